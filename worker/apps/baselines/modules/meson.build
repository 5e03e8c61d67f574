cuda_modules += {'nccl': {
  'kernels': files('../../../cuda/convert.cu'),
  'sources': files('nccl.c', '../../../cuda/communicator.c', '../../../cuda/gpu.c'),
  'libraries': ['nccl'],
  'dependencies': [base_dep]}}

host_modules = {}
mpi_dep = dependency('mpi', language: 'c', required: get_option('mpi'), include_type: 'system')
if mpi_dep.found()
  host_modules += {'mpi': ['mpi.c', mpi_dep]}
endif

if add_languages('cpp', native: false, required: get_option('gloo'))
  gloo_dep = meson.get_compiler('cpp').find_library('gloo', has_headers: 'gloo/allreduce.h',
    required: get_option('gloo'))
  # Gloo has no numbered releases to ask for.
  if gloo_dep.found() and meson.get_compiler('cpp').compiles('''
      #include <gloo/rendezvous/context.h>
      using namespace gloo;
      void f(rendezvous::Context &c, rendezvous::Store &s, std::shared_ptr<transport::Device> &d)
      { c.connectFullMesh(s, d); }''', name: 'Gloo takes a plain store')
    host_modules += {'gloo': ['gloo.cpp', gloo_dep]}
  elif get_option('gloo').enabled()
    error('this Gloo is not supported; Debian 12\'s libgloo-dev is')
  endif
endif

foreach name, module : host_modules
  shared_library(name, module[0], dependencies: [base_dep, module[1]], name_prefix: '',
    # -O3 vectorises the sum in Gloo's header.
    cpp_args: ['-O3', '-DGRADSUM_VERSION_STRING="@0@"'.format(meson.project_version())],
    gnu_symbol_visibility: 'hidden', install: true, install_dir: module_dir)
endforeach
