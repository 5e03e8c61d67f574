if not have_bert
  subdir_done()
endif

files_dep = declare_dependency(dependencies: bert_model_dep,
  link_with: static_library('model_files', 'rig/files.c', dependencies: base_dep))
trial_dep = declare_dependency(dependencies: [bert_model_dep, cmocka_dep],
  link_with: static_library('model_trial', 'rig/trial.c', dependencies: [base_dep, cmocka_dep]))

test('model', executable('test-model', 'test_model.c', dependencies: trial_dep), timeout: 300)
test('product', executable('test-product', 'test_product.c', dependencies: trial_dep), timeout: 300)

executable('model-probe', 'probe.c', dependencies: files_dep)
executable('model-throughput', 'throughput.c', dependencies: files_dep)
executable('test-bert-cuda', 'cuda/bench.c', 'cuda/scenarios.c', 'cuda/test_backend.c',
  dependencies: [files_dep, trial_dep])
