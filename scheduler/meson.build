scheduler_lib = static_library('scheduler',
  'epochs.c', 'geometry.c', 'membership.c', 'scheduler.c', 'service.c', 'shares.c', 'tensors.c',
  'port/door.c', 'port/strangers.c', 'reports/census.c', 'reports/phrases.c',
  'reports/survey.c',
  dependencies: common_dep)
scheduler_dep = declare_dependency(link_with: scheduler_lib, dependencies: common_dep)
executable('gradsum-scheduler', 'main.c', dependencies: scheduler_dep, install: true)
