models_deps = [base_dep, dependency('jansson', version: '>=2.14')]
models_lib = static_library('models', 'replay/models.c', dependencies: models_deps)
models_dep = declare_dependency(link_with: models_lib, dependencies: models_deps)

bench_sources = ['comm.c', 'comm/nccl.c', 'device.c', 'main.c', 'measure.c', 'pattern.c',
  'replay/replay.c', 'report.c']
bench_flags = []
bench_deps = [models_dep, baseline_dep, libgradsum_static_dep]

if mpi_dep.found()
  bench_sources += 'comm/mpi.c'
  bench_flags += '-DHAVE_MPI'
  bench_deps += mpi_dep
endif

bench_program = executable('gradsum-bench', bench_sources, c_args: bench_flags,
  include_directories: public_include, dependencies: bench_deps, install: true)
