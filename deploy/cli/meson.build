executable('gradsum', 'gradsum.c', 'launch.c', 'run.c',
  'compare/start.c',
  'doctor/advice.c', 'doctor/command.c', 'doctor/host.c', 'doctor/links.c', 'doctor/speed.c',
  'plan/command.c', 'plan/hardware.c', 'plan/plan.c', 'plan/predict.c', 'plan/rates.c',
  'plan/report.c',
  'status/command.c', 'status/query.c', 'status/print.c', 'status/report.c', 'status/target.c',
  'trace/command.c', 'trace/merge.c', 'trace/source.c',
  'ssh/hostfile.c', 'ssh/hosts.c', 'ssh/relay.c', 'ssh/remote.c', 'ssh/bootstrap.c',
  c_args: ['-DDEPLOY_BUILD_FOLDER="@0@"'.format(meson.current_build_dir()),
           '-DDEPLOY_SOURCE_FOLDER="@0@"'.format(meson.current_source_dir()),
           '-DBINDIR_TO_LIBDIR="@0@"'.format(bindir_to_libdir)],
  dependencies: [launcher_dep, libgradsum_static_dep, models_dep, scheduler_dep],
  install: true)
executable('bpslaunch', 'bpslaunch.c', 'launch.c', dependencies: launcher_dep, install: true)

install_subdir('compare', install_dir: module_dir, install_tag: 'runtime',
  exclude_files: 'start.c', exclude_directories: '__pycache__')
