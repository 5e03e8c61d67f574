settings_lib = static_library('settings', 'environment.c', 'launchers.c', 'nccl_list.c', 'placement.c',
  'secret.c', 'settings.c', 'settings_table.c', dependencies: base_dep)
settings_dep = declare_dependency(link_with: settings_lib, dependencies: base_dep)
