# Only these files are built for more than the baseline; dispatch.c calls one if the CPU can run it.
sum_kernel_flags = {
  'x86_64': {'avx2': ['-mavx2', '-mf16c'], 'avx512': ['-mavx512f', '-mavx512bw', '-mavx512dq']},
  'aarch64': {'neon': []},
}
sum_kernel_objects = []
foreach name, flags : sum_kernel_flags.get(host_machine.cpu_family(), {})
  sum_kernel_objects += static_library('sum-' + name, name + '.c', c_args: flags + unfuzzed_flags,
    include_directories: root_include).extract_all_objects(recursive: false)
endforeach

sum_portable_sources = files('dispatch.c', 'int4.c', 'onebit.c', 'scalar.c')
sum_headers = files('blocks.h', 'int4.h', 'kernels.h', 'onebit.h', 'quads.h', 'sum.h', 'vector.h', 'vector_wire.h')
sum_lib = static_library('sum', sum_portable_sources,
  'feedback/feedback.c', 'feedback/signs.c', 'feedback/top_blocks.c', objects: sum_kernel_objects,
  include_directories: root_include)
sum_dep = declare_dependency(link_with: sum_lib, include_directories: root_include,
  dependencies: math_dep)
