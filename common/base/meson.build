base_lib = static_library('base', 'cli.c', 'clock.c', 'log.c', 'parse.c', 'status.c',
  'settings.c', 'settings_table.c',
  include_directories: root_include)
base_dep = declare_dependency(link_with: base_lib, include_directories: root_include,
  dependencies: [threads_dep, math_dep])
