bert_model_lib = static_library('bert_model', 'backend.c', 'device.c', 'batch.c', 'config.c', 'create.c',
  'graphs.c', 'optimizer.c', 'parameters.c', 'passes.c', 'layers/attention.c', 'layers/blocks.c',
  'layers/embeddings.c', 'layers/feed_forward.c', 'layers/inputs.c', 'layers/masked_lm.c',
  'layers/next_sentence.c', 'layers/store.c',
  dependencies: base_dep, link_with: bert_cpu_lib)
bert_model_dep = declare_dependency(link_with: bert_model_lib, dependencies: base_dep)
