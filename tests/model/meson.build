if not have_bert
  subdir_done()
endif

model_rig_dep = declare_dependency(dependencies: bert_model_dep,
  link_with: static_library('model_rig', 'rig/files.c', 'rig/trial.c',
    dependencies: [bert_model_dep, cmocka_dep]))

test('model', executable('test-model', 'test_model.c', dependencies: [model_rig_dep, cmocka_dep]),
  timeout: 300)
executable('model-probe', 'probe.c', dependencies: model_rig_dep)
