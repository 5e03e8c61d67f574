models_deps = [base_dep, dependency('jansson', version: '>=2.14')]
models_lib = static_library('models', 'replay/models.c', dependencies: models_deps)
models_dep = declare_dependency(link_with: models_lib, dependencies: models_deps)

bench_deps = [models_dep, baseline_dep]
bench_program = executable('gradsum-bench', 'coder.c', 'comm.c', 'device.c', 'main.c', 'measure.c',
  'operands.c', 'pattern.c', 'replay/replay.c', 'report.c', dependencies: bench_deps, install: true)
