# What gradsum-worker shares with the gradsum command.
launcher_lib = static_library('launcher', 'descendants.c', 'gpus.c', 'news.c', 'process.c',
  'replacement.c', 'supervisor.c', dependencies: settings_dep)
launcher_dep = declare_dependency(link_with: launcher_lib,
  dependencies: [settings_dep, dl_dep])
