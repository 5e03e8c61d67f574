scheduler_lib = static_library('scheduler',
  'admission.c', 'attempts.c', 'groups.c', 'life_cycle.c', 'loss.c', 'membership.c', 'phrases.c',
  'recovery.c', 'scheduler.c', 'standby.c', 'tensors.c', 'transport.c',
  'elastic/outside.c', 'elastic/quorum.c', 'elastic/regrouping.c',
  'epoch/epochs.c', 'epoch/geometry.c',
  'rates/links.c', 'rates/rates.c', 'rates/survey.c',
  'port/deputy.c', 'port/forwarding.c',
  'port/listener.c', 'port/hosted.c', 'port/service.c', 'port/strangers.c',
  'reports/stall_query.c', 'reports/status_query.c',
  dependencies: common_dep)
scheduler_dep = declare_dependency(link_with: scheduler_lib, dependencies: common_dep)
executable('gradsum-scheduler', 'main.c', dependencies: scheduler_dep, install: true)
