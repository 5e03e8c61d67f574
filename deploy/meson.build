executable('gradsum', 'gradsum.c', 'launch.c', 'run.c',
  'doctor/command.c', 'doctor/host.c', 'doctor/links.c',
  dependencies: [launcher_dep, libgradsum_static_dep, common_dep], install: true)
executable('bpslaunch', 'bpslaunch.c', 'launch.c', dependencies: launcher_dep, install: true)
