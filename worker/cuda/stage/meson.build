cuda_modules += {'stage': {
  'kernels': files('../convert.cu'),
  'sources': files('callers.c', 'hop.c', 'lifetime.c', 'phases.c', 'tickets.c',
    '../communicator.c', '../gpu.c'),
  'libraries': ['nccl'],
  'dependencies': [base_dep]}}
