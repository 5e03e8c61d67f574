commands_parts = declare_dependency(sources: files(
  'targets/commands/ssh.c', 'targets/commands/status.c',
  '../../deploy/cli/plan/command.c', '../../deploy/cli/plan/predict.c',
  '../../deploy/cli/plan/hardware.c', '../../deploy/cli/plan/plan.c',
  '../../deploy/cli/plan/rates.c', '../../deploy/cli/plan/report.c',
  '../../deploy/cli/ssh/bootstrap.c',
  '../../deploy/cli/status/query.c', '../../deploy/cli/status/print.c', '../../deploy/cli/status/report.c',
  '../../deploy/cli/status/target.c',
  '../../deploy/cli/trace/command.c', '../../deploy/cli/trace/merge.c', '../../deploy/cli/trace/source.c'))
offers_parts = declare_dependency(sources: files(
  'targets/offers/shm.c', has_verbs ? 'targets/offers/verbs.c' : 'targets/offers/no_verbs.c'))

# For each target: what it links, and the functions that it takes the place of.
fuzz_targets = {
  'commands': [[commands_parts, launcher_dep, models_dep, scheduler_dep, sum_dep],
    ['calloc', 'channel_monitor', 'channel_next_event', 'channel_open', 'chdir', 'dup', 'exit',
     'free', 'getdelim', 'memfd_create', 'message_receive', 'news_direct_to', 'news_write',
     'predict_gradsum', 'putenv', 'writev',
     'zmq_close', 'zmq_connect', 'zmq_poll', 'zmq_recv', 'zmq_send', 'zmq_setsockopt',
     'zmq_socket']],
  'control': [scheduler_dep, []],
  'frames': [[libgradsum_static_dep, engine_dep], ['loop_watch', 'recv', 'sendmsg']],
  'greeting': [common_dep,
    ['accept4', 'loop_unwatch', 'loop_watch', 'recv', 'send', 'socket_connect', 'socket_listen',
     'tcp_create']],
  'messages': [[libgradsum_static_dep, common_dep], ['mesh_trunk_to_worker', 'trunk_send']],
  'node': [[libgradsum_static_dep, common_dep],
    ['connector_begin_epoch', 'connector_cancel', 'connector_close', 'connector_dial',
     'connector_end_epoch', 'connector_open', 'getrandom', 'loop_start', 'scheduler_connection_close', 'scheduler_connection_listen',
     'scheduler_connection_open', 'scheduler_connection_send']],
  'local': [[libgradsum_static_dep, common_dep],
    ['accept4', 'bind', 'connect', 'getsockopt', 'lane_append', 'lane_on_summons', 'listen',
     'loop_watch', 'poll', 'recv', 'recvmsg', 'send', 'sendmsg', 'socket']],
  'offers': [[offers_parts, common_dep],
    ['bind', 'getsockname', 'greeting_hear', 'poller_expect', 'poller_join', 'poller_leave', 'poller_queue',
     'recv', 'recvmsg', 'send', 'sendmsg', 'socket']],
  'records': [common_dep, ['loop_watch', 'recvmsg']],
  'settings': [[common_dep, launcher_dep,
    declare_dependency(sources: '../../deploy/cli/ssh/hostfile.c')], []],
  'store': [common_dep, ['socket_connect']],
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
