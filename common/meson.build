zmq_dep = dependency('libzmq')
common_lib = static_library('common',
  'control/client.c', 'control/describe.c', 'control/member.c', 'control/message.c',
  'control/roster.c',
  'net/loop.c', 'net/mesh.c', 'net/pipe.c', 'net/socket.c', 'net/tcp.c', 'net/wiring.c',
  dependencies: [base_dep, proto_dep, zmq_dep])
common_dep = declare_dependency(link_with: common_lib, dependencies: [base_dep, proto_dep, zmq_dep])
