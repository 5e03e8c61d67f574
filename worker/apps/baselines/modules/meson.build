# The baselines' libraries are modules, so that gradsum-bert starts on a machine that lacks them.
ring_modules = {}
if mpi_dep.found()
  ring_modules += {'mpi': ['mpi.c', mpi_dep]}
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
    ring_modules += {'gloo': ['gloo.cpp', gloo_dep]}
  elif get_option('gloo').enabled()
    error('this Gloo is not supported; Debian 12\'s libgloo-dev is')
  endif
endif

foreach name, module : ring_modules
  shared_library(name, module[0], dependencies: [base_dep, module[1]], name_prefix: '',
    # -O3 vectorises the sum in Gloo's header.
    cpp_args: ['-O3', '-DGRADSUM_VERSION_STRING="@0@"'.format(meson.project_version())],
    gnu_symbol_visibility: 'hidden', install: true, install_dir: module_dir)
endforeach
