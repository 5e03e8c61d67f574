executable('idle-worker', 'idle.c', include_directories: public_include,
  dependencies: libgradsum_static_dep)
executable('sum-rate', 'sum_rate.c', dependencies: [base_dep, sum_dep])
executable('message-worker', 'messages.c', dependencies: [libgradsum_dep, base_dep])
if has_verbs
  executable('fast-links', 'fast_links/main.c', 'fast_links/nic.c',
    dependencies: [libgradsum_static_dep, engine_dep])
endif
if have_bert
  executable('paced-bert', 'paced_bert.c', meson.project_source_root() / 'worker/apps/bert/main.c',
    dependencies: bert_train_dep, link_args: '-Wl,--wrap=bert_model_accumulate')
endif
