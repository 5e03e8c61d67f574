zmq_dep = dependency('libzmq', version: '>=4.3')
sodium_dep = dependency('libsodium')

# Only libibverbs's header is needed: the library is loaded at run time.
has_verbs = cc.has_header_symbol('infiniband/verbs.h', 'ibv_query_gid_ex',
  required: get_option('rdma'))
verbs_sources = not has_verbs ? files('net/verbs/absent.c') : files(
  'net/verbs/fabric.c', 'net/verbs/library.c', 'net/verbs/poller.c', 'net/verbs/ports.c',
  'net/verbs/queue_pair.c', 'net/verbs/verbs.c')

common_lib = static_library('common',
  'auth/greeting.c', 'auth/keys.c', 'auth/refusal.c',
  'control/describe.c', 'control/message.c', 'control/roster.c',
  'launch/registry.c',
  'net/splicer.c', 'net/loop.c', 'net/mesh.c', 'net/socket.c', 'net/wiring.c',
  'net/transport/channel.c', 'net/transport/handshake.c', 'net/transport/pipe.c',
  'net/transport/shm.c', 'net/transport/tcp.c',
  'net/verbs/choice.c', verbs_sources,
  'node/client.c', 'node/clock_offset.c', 'node/daemon.c', 'node/line.c',
  'node/member.c', 'node/notice.c', 'node/torch_store.c',
  dependencies: [settings_dep, proto_dep, zmq_dep, sodium_dep])
common_dep = declare_dependency(link_with: common_lib,
  dependencies: [settings_dep, proto_dep, zmq_dep, sodium_dep])
