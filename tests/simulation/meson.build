executable('simulator', 'host.c', 'job.c', 'main.c', 'mishaps.c',
  'program/oracle.c', 'program/workload.c', 'world/control.c', 'world/events.c', 'world/network.c',
  link_args: '-Wl,--wrap=control_send,--wrap=loop_post,--wrap=roster_ring_bytes',
  dependencies: [libgradsum_static_dep, common_dep])
