# The world defines connector.h, scheduler_connection.h and place.h, so the library's are not linked.
simulator_flags = []
foreach function : ['clock_now', 'epoll_wait', 'eventfd_write', 'loop_create', 'loop_post',
                    'loop_start', 'loop_stop', 'roster_ring_bytes', 'timer_arm', 'timerfd_settime']
  simulator_flags += '-Wl,--wrap=' + function
endforeach
executable('simulator', 'hosts.c', 'main.c', 'mishaps.c', 'run.c', 'program/oracle.c',
  'program/training.c', 'program/workload.c',
  'world/connector.c', 'world/control.c', 'world/events.c', 'world/job.c', 'world/network.c',
  'world/links.c', 'world/rates.c', 'world/threads.c',
  link_args: simulator_flags, dependencies: [libgradsum_static_dep, engine_dep])
