bert_hub_lib = static_library('bert_hub',
  'export.c', 'folder.c', 'import_config.c', 'import_tokenizer.c', 'import_weights.c',
  'safetensors.c',
  dependencies: [bert_data_dep, bert_model_dep])
bert_hub_dep = declare_dependency(link_with: bert_hub_lib,
  dependencies: [bert_data_dep, bert_model_dep])
