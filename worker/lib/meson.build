libgradsum_sources = files(
  'api.c', 'context.c', 'generations.c', 'group.c', 'operation.c', 'departure.c', 'partition_state.c', 'pipeline.c', 'worker.c',
  'intake/claims.c', 'intake/host_buffer.c', 'intake/intake.c',
  'intake/request.c', 'intake/watchdog.c',
  'lane/allocator.c', 'lane/balancer.c', 'lane/lane.c', 'lane/lanes.c', 'lane/replay_log.c',
  'message/inquiry.c', 'message/mailbox.c', 'message/receiving.c', 'message/sending.c',
  'message/state.c',
  'observe/timeline.c', 'observe/trace.c',
  'order/voter.c', 'order/cut.c', 'order/local.c', 'order/sequencer.c',
  'stage/device.c', 'stage/host.c', 'stage/stages.c')

libgradsum_static = static_library('gradsum_static', libgradsum_sources,
  include_directories: public_include,
  dependencies: [engine_dep, scheduler_dep])
libgradsum_linkage = {
  'link_whole': libgradsum_static,
  'dependencies': [engine_dep, scheduler_dep],
  'link_args': '-Wl,--version-script=' + meson.current_source_dir() / 'exports.map',
  'link_depends': files('exports.map'),
}
libgradsum = shared_library('gradsum', kwargs: libgradsum_linkage,
  version: meson.project_version(),
  soversion: '0',
  install: not get_option('wheel'))

libgradsum_dep = declare_dependency(link_with: libgradsum, include_directories: public_include)
libgradsum_static_dep = declare_dependency(link_with: libgradsum_static,
  include_directories: public_include)

import('pkgconfig').generate(
  name: 'gradsum',
  description: 'Sums tensors across the processes of a training job, through CPU servers',
  libraries: ['-L${libdir}', '-lgradsum'])
