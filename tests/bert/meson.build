if not have_bert
  subdir_done()
endif

executable('dump_batches', 'dump_batches.c', dependencies: [bert_data_dep, bert_model_dep])
test('shards', executable('test_shards', 'data/test_shards.c',
  dependencies: [bert_data_dep, bert_model_dep, cmocka_dep]))
test('text', executable('test_text', 'data/test_text.c',
  dependencies: [bert_text_dep, utf8proc_dep, cmocka_dep]))
