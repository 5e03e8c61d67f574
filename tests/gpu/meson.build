if not cuda_found
  subdir_done()
endif

# Optimised in every build type: kernels and matrix products are most of these tests' time.
doubles_options = ['cpp_std=c++17', 'optimization=3']

doubles_lib = shared_library('gpu_doubles', 'shim/block.cpp', 'doubles/cublaslt.cpp',
  'doubles/device.cpp', 'doubles/memory.cpp', 'doubles/nccl.cpp', 'doubles/runtime.cpp',
  # LeakSanitizer crashes on thread-local memory that is allocated after dlopen().
  cpp_args: '-ftls-model=initial-exec',
  dependencies: [cuda_headers_dep, threads_dep], override_options: doubles_options)

# A GPU faults on a misaligned access, so the shim must too.
shim_args = ['-fno-strict-aliasing', '-ffp-contract=off', '-Wno-unknown-pragmas']
if get_option('b_sanitize') == 'none'
  shim_args += ['-fsanitize=alignment', '-fsanitize-undefined-trap-on-error']
endif

# In place of cudart_dep, cuBLASLt and NCCL.
doubles_dep = declare_dependency(link_with: doubles_lib, compile_args: shim_args,
  dependencies: [cuda_headers_dep, math_dep])

# In place of nvcc_compile.
shim_compile = generator(find_program('echo'), output: '@PLAINNAME@.cpp', capture: true,
  arguments: '#include "tests/gpu/shim/shim.h"\n#include "@INPUT@"')

executable('doubles-probe', shim_compile.process('doubles/probe.cu'),
  dependencies: doubles_dep, override_options: doubles_options)

subdir('modules')
subdir('programs')
