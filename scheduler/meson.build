scheduler_lib = static_library('scheduler',
  'course.c', 'loss.c', 'membership.c', 'postman.c', 'scheduler.c', 'tensors.c',
  'epoch/epochs.c', 'epoch/geometry.c', 'epoch/shares.c',
  'port/door.c', 'port/hosted.c', 'port/service.c', 'port/strangers.c',
  'reports/census.c', 'reports/phrases.c', 'reports/survey.c',
  dependencies: common_dep)
scheduler_dep = declare_dependency(link_with: scheduler_lib, dependencies: common_dep)
executable('gradsum-scheduler', 'main.c', dependencies: scheduler_dep, install: true)
