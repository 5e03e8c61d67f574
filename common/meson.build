zmq_dep = dependency('libzmq', version: '>=4.3')
sodium_dep = dependency('libsodium')
gcrypt_dep = dependency('libgcrypt', version: '>=1.8')

# Only libibverbs's header is needed: the library is loaded at run time.
has_verbs = cc.has_header_symbol('infiniband/verbs.h', 'ibv_query_gid_ex',
  required: get_option('rdma'))
verbs_sources = not has_verbs ? files('net/verbs/absent.c') : files(
  'net/verbs/events.c', 'net/verbs/fabric.c', 'net/verbs/library.c', 'net/verbs/poller.c', 'net/verbs/ports.c',
  'net/verbs/queue_pair.c', 'net/verbs/verbs.c')

common_lib = static_library('common',
  'auth/cipher.c', 'auth/greeting.c', 'auth/keys.c', 'auth/refusal.c',
  'control/describe.c', 'control/message.c', 'control/roster.c', 'control/session.c',
  'control/shares.c',
  'launch/registry.c', 'launch/standing.c',
  'net/attempt.c', 'net/connector.c', 'net/lazy.c', 'net/loop.c', 'net/mesh.c', 'net/socket.c', 'net/splicer.c',
  'net/encryption.c', 'net/trunk.c',
  'net/transport/channel.c', 'net/transport/encrypted.c', 'net/transport/long_path.c', 'net/transport/pipe.c',
  'net/transport/shm.c', 'net/transport/tcp.c',
  'net/verbs/choice.c', 'net/verbs/pci.c', verbs_sources,
  'node/clock_offset.c', 'node/control.c', 'node/daemon.c', 'node/join.c', 'node/link_reports.c',
  'node/member.c', 'node/notice.c', 'node/place.c', 'node/scheduler_connection.c',
  'node/search.c',
  'node/torch_store.c', 'node/gauge/flood.c', 'node/gauge/meter.c',
  dependencies: [settings_dep, proto_dep, zmq_dep, sodium_dep, gcrypt_dep])
common_dep = declare_dependency(link_with: common_lib,
  dependencies: [settings_dep, proto_dep, zmq_dep, sodium_dep, gcrypt_dep])
