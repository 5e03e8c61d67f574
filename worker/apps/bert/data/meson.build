subdir('prepare/input')
bert_data_lib = static_library('bert_data', bert_input_sources,
  'corpus.c', 'document.c', 'json_file.c', 'loader.c', 'passages.c', 'sampler.c', 'shard.c',
  'prepare/command.c', 'prepare/counting.c', 'prepare/encoding.c', 'prepare/prepare.c',
  'prepare/sentences.c', 'prepare/statistics.c',
  'prepare/output/staging.c', 'prepare/output/writer.c',
  'tokenizer/added_json.c', 'tokenizer/choose.c', 'tokenizer/command.c', 'tokenizer/compare.c',
  'tokenizer/gather.c', 'tokenizer/load.c', 'tokenizer/locate.c', 'tokenizer/pipeline.c',
  'tokenizer/save.c', embed.process('tokenizer/download.py'),
  dependencies: [bert_text_dep, bert_input_deps, jansson_dep, utf8proc_dep, xxhash_dep])
bert_data_dep = declare_dependency(link_with: bert_data_lib,
  dependencies: [bert_text_dep, jansson_dep])
