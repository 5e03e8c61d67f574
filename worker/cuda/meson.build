# Builds every entry of `cuda_modules`, into this one folder. An entry is
#   'NAME': {'kernels': files('a.cu'), 'sources': files('b.c'), 'libraries': ['cublasLt'],
#            'dependencies': [base_dep]}
# and gives NAME.so. nvcc compiles the kernels; the other sources go to the usual compilers.

cuda_found = false
nvcc = find_program('nvcc', '/usr/local/cuda/bin/nvcc', required: get_option('cuda'))
if not nvcc.found() or not add_languages('cpp', native: false, required: get_option('cuda'))
  subdir_done()
endif
cpp = meson.get_compiler('cpp')

# nvcc may be a link or a wrapper, so ask it where its toolkit is.
nvcc_plan = run_command(nvcc, '--dryrun', '-E', '-x', 'cu', '/dev/null', check: true).stderr()
cuda_root = run_command('realpath', nvcc_plan.split('#$ TOP=')[1].split('\n')[0],
  check: true).stdout().strip()

fs = import('fs')
cuda_include_args = []
cuda_library_dirs = []
# In a conda environment the toolkit is PREFIX/targets/x86_64-linux, and NCCL is in PREFIX.
foreach root : [cuda_root, cuda_root / 'targets' / host_machine.cpu_family() + '-linux',
                cuda_root.split('/targets/')[0]]
  if (root / 'include' not in ['/usr/include'] + cuda_include_args and
      (fs.exists(root / 'include/cuda_runtime.h') or fs.exists(root / 'include/nccl.h')))
    cuda_include_args += ['-isystem', root / 'include']
    cuda_library_dirs += root / (fs.is_dir(root / 'lib64') ? 'lib64' : 'lib')
  endif
endforeach

cuda_libraries = {}
foreach name, header : {'cudart_static': 'cuda_runtime.h', 'cublasLt': 'cublasLt.h', 'nccl': 'nccl.h'}
  library = cpp.find_library(name, dirs: cuda_library_dirs, required: get_option('cuda'))
  if not library.found() or not cpp.has_header(header, args: cuda_include_args,
                                               required: get_option('cuda'))
    subdir_done()
  endif
  cuda_libraries += {name: library}
endforeach
cuda_found = true

cuda_version_arg = '-DGRADSUM_VERSION_STRING="@0@"'.format(meson.project_version())
cuda_headers_dep = declare_dependency(compile_args: cuda_include_args + cuda_version_arg,
  include_directories: [root_include, public_include])
cudart_dep = declare_dependency(dependencies: [cuda_headers_dep, cuda_libraries['cudart_static'],
  threads_dep, dl_dep, cc.find_library('rt')])

cuda_architectures = get_option('gpu_architectures')
if cuda_architectures.length() == 0
  known = run_command(nvcc, '--list-gpu-code', check: true).stdout().split()
  foreach architecture : ['70', '75', '80', '86', '89', '90', '100', '120']
    cuda_architectures += 'sm_' + architecture in known ? [architecture] : []
  endforeach
endif
nvcc_args = ['-std=c++17', '-O3', '--expt-relaxed-constexpr', '-Wno-deprecated-gpu-targets',
  '-ccbin', cpp.cmd_array()[-1], '-Xcompiler=-fPIC,-fvisibility=hidden,-ffp-contract=off,-Wall',
  '-Xfatbin=-compress-all', cuda_version_arg,
  '-I' + meson.project_source_root(), '-I' + meson.project_source_root() / 'worker/include']
foreach architecture : cuda_architectures
  nvcc_args += '-gencode=arch=compute_@0@,code=sm_@0@'.format(architecture)
endforeach
# The driver compiles this PTX for later cards.
nvcc_args += '-gencode=arch=compute_@0@,code=compute_@0@'.format(cuda_architectures[-1])
if get_option('debug')
  nvcc_args += '-lineinfo'
endif
if get_option('werror')
  nvcc_args += ['-Werror=all-warnings', '-Xcompiler=-Werror']
endif
nvcc_compile = generator(nvcc, output: '@PLAINNAME@.o', depfile: '@PLAINNAME@.d',
  arguments: nvcc_args + ['-MD', '-MF', '@DEPFILE@', '-c', '@INPUT@', '-o', '@OUTPUT@'])

foreach name, module : cuda_modules
  libraries = []
  foreach library : module.get('libraries', [])
    libraries += cuda_libraries[library]
  endforeach
  kernels = []
  foreach kernel : module.get('kernels', [])
    kernels += nvcc_compile.process(kernel, preserve_path_from: meson.project_source_root())
  endforeach
  shared_library(name, kernels, module.get('sources', []),
    dependencies: [cudart_dep, libraries, module.get('dependencies', [])],
    name_prefix: '', link_language: 'cpp', gnu_symbol_visibility: 'hidden',
    # Our copy of the runtime must not meet a framework's.
    link_args: '-Wl,--exclude-libs,ALL',
    override_options: 'cpp_std=c++17',
    install: true, install_dir: module_dir,
    install_rpath: ':'.join(cuda_library_dirs))
endforeach
