bert_data_lib = static_library('bert_data',
  'corpus.c', 'files.c', 'loader.c', 'passages.c', 'sampler.c', 'shard.c',
  'prepare/command.c', 'prepare/prepare.c', 'prepare/sentences.c', 'prepare/staging.c',
  'prepare/statistics.c', 'prepare/writer.c',
  dependencies: [bert_text_dep, jansson_dep, utf8proc_dep, xxhash_dep])
bert_data_dep = declare_dependency(link_with: bert_data_lib,
  dependencies: [bert_text_dep, jansson_dep])
