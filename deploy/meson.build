executable('gradsum', 'gradsum.c', 'launch.c', 'run.c',
  'doctor/command.c', 'doctor/host.c', 'doctor/links.c',
  'plan/command.c', 'plan/predict.c', 'plan/report.c',
  'ssh/hostfile.c', 'ssh/relay.c', 'ssh/remote.c', 'ssh/tether.c',
  dependencies: [launcher_dep, libgradsum_static_dep, models_dep, scheduler_dep], install: true)
executable('bpslaunch', 'bpslaunch.c', 'launch.c', dependencies: launcher_dep, install: true)
