# For each target: what it links, and the functions that it takes the place of.
fuzz_targets = {
  'control': [scheduler_dep, []],
  'frames': [[libgradsum_static_dep, common_dep], ['loop_watch', 'recv', 'sendmsg']],
  'greeting': [common_dep, ['accept4', 'poll', 'recv', 'send', 'socket_connect']],
  'settings': [[settings_dep, declare_dependency(sources: '../../deploy/ssh/hostfile.c')], []],
}
if have_bert
  fuzz_targets += {
    'corpus': [[bert_data_dep, bert_model_dep, xxhash_dep], []],
    'model': [[bert_train_dep, xxhash_dep], []],
    'presets': [bert_train_dep, ['cli_refuse', 'presets_read']],
    'text': [[bert_data_dep, zlib_dep], ['read']],
  }
endif

# A build without libFuzzer replays the seeds.
fuzz_rig = static_library('fuzz_rig', 'rig/fuzz.c', has_libfuzzer ? [] : 'rig/replay.c',
  dependencies: base_dep)

foreach name, needs : fuzz_targets
  flags = has_libfuzzer ? ['-fsanitize=fuzzer'] : []
  foreach function : needs[1]
    flags += '-Wl,--wrap=' + function
  endforeach
  target = executable('fuzz-' + name, 'targets' / name + '.c', link_whole: fuzz_rig,
    link_args: flags, dependencies: [base_dep, needs[0]])
  if not has_libfuzzer
    test('fuzz-' + name, target, args: meson.current_source_dir() / 'seeds' / name)
  endif
endforeach
