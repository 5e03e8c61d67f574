cuda_modules += {'baseline': {
  'kernels': files('../../cuda/convert.cu'),
  'sources': files('modules/nccl.c', '../../cuda/communicator.c', '../../cuda/gpu.c'),
  'libraries': ['nccl'],
  'dependencies': [base_dep]}}

# What programs link, with or without CUDA.
baseline_dep = declare_dependency(
  link_with: static_library('baseline', 'baseline.c', dependencies: [base_dep, libgradsum_static_dep]))
subdir('modules')
