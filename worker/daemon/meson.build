pinning_dep = declare_dependency(sources: 'pinning.c', dependencies: dependency('hwloc'))

executable('gradsum-worker', 'main.c', dependencies: [common_dep, launcher_dep, pinning_dep], install: true)
