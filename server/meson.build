engine_dep = declare_dependency(
  link_with: static_library('engine', 'engine.c', 'engines.c', 'server.c',
    dependencies: [common_dep, sum_dep]),
  dependencies: [common_dep, sum_dep])
executable('gradsum-server', 'main.c', dependencies: engine_dep, install: true)
