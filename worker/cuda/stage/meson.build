subdir('device')

cuda_modules += {'stage': {
  'kernels': files('../convert.cu', '../int8.cu') + gpu_device_kernels,
  'sources': files('callers.c', 'hop.c', 'launches.c', 'lifetime.c', 'nccl_calls.c',
    'phases.c', 'slices.c', '../communicator.c', '../gpu.c') + gpu_device_sources,
  'libraries': ['nccl'],
  'dependencies': [base_dep]}}
