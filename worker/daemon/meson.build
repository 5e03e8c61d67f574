# What gradsum-worker shares with the gradsum command.
launcher_lib = static_library('launcher', 'descendants.c', 'gpus.c', 'process.c', 'supervisor.c',
  dependencies: base_dep)
launcher_dep = declare_dependency(link_with: launcher_lib,
  dependencies: [settings_dep, dl_dep])

card_dep = declare_dependency(
  link_with: static_library('card', 'card.c', dependencies: common_dep), dependencies: common_dep)

pinning_dep = declare_dependency(sources: 'pinning.c', dependencies: dependency('hwloc'))

executable('gradsum-worker', 'main.c', dependencies: [card_dep, launcher_dep, pinning_dep], install: true)
