bert_train_lib = static_library('bert_train',
  'command.c', 'job.c', 'loop.c', 'options.c',
  'exchange/exchange.c', 'exchange/nccl.c', 'exchange/push_pull.c',
  'output/metrics.c', 'output/progress.c',
  dependencies: [bert_hub_dep, libgradsum_static_dep])
bert_train_dep = declare_dependency(link_with: bert_train_lib,
  dependencies: [baseline_dep, bert_hub_dep, libgradsum_static_dep])
