subdir('output')
bert_train_lib = static_library('bert_train', bert_output_sources,
  'command.c', 'feed.c', 'job.c', 'loop.c', 'options.c', 'origin.c', 'schedule.c', 'step.c',
  'checkpoint/checkpoint.c', 'checkpoint/extras.c', 'checkpoint/own_state.c',
  'checkpoint/run_id.c', 'checkpoint/storage.c', 'checkpoint/state.c',
  'modes/asynchronous.c', 'modes/fragments.c', 'modes/local_steps.c', 'modes/rounds.c',
  'ranks/resources.c', 'ranks/drift.c', 'ranks/vocabulary.c',
  'recovery/detach.c', 'recovery/hand_over.c', 'recovery/regroup.c', 'recovery/rescue.c',
  'recovery/signals.c',
  'exchange/allreduce.c', 'exchange/feedback.c', 'exchange/push_pull.c',
  dependencies: [bert_hub_dep, bert_output_deps, bert_presets_dep, libgradsum_static_dep])
bert_train_dep = declare_dependency(link_with: bert_train_lib,
  dependencies: [baseline_dep, bert_hub_dep, bert_presets_dep, launcher_dep, libgradsum_static_dep])
