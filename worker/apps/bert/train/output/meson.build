bert_output_sources = files('events.c', 'metrics.c', 'output.c', 'progress.c')
event_pb = custom_target('event_pb', input: 'event.proto', output: ['event.pb-c.c', 'event.pb-c.h'],
  command: [find_program('protoc-c'), '--proto_path=@CURRENT_SOURCE_DIR@', '--c_out=@OUTDIR@',
            '@INPUT@'])
bert_output_deps = [declare_dependency(sources: event_pb, dependencies: protobuf_dep)]
