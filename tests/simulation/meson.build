executable('simulator', 'control.c', 'events.c', 'host.c', 'job.c', 'main.c', 'mishaps.c',
  'network.c', 'oracle.c', 'workload.c',
  link_args: '-Wl,--wrap=control_send,--wrap=loop_post',
  dependencies: [libgradsum_static_dep, common_dep])
