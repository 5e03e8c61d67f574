control_pb = custom_target('control_pb',
  input: 'control.proto',
  output: ['control.pb-c.c', 'control.pb-c.h'],
  command: [find_program('protoc-c'), '--proto_path=@CURRENT_SOURCE_DIR@', '--c_out=@OUTDIR@',
            '@INPUT@'])
protobuf_dep = dependency('libprotobuf-c')
proto_dep = declare_dependency(
  sources: control_pb[1],
  link_with: static_library('proto', control_pb, dependencies: protobuf_dep),
  dependencies: protobuf_dep)
