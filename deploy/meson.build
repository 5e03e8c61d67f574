executable('gradsum', 'gradsum.c', 'launch.c', 'run.c', dependencies: launcher_dep, install: true)
executable('bpslaunch', 'bpslaunch.c', 'launch.c', dependencies: launcher_dep, install: true)
