# Only these files are built for more than the baseline; product.c calls one if the CPU can run it.
tile_kernel_flags = {'x86_64': {'avx2': ['-mavx2', '-mfma'], 'avx512': ['-mavx512f']}}
tile_kernel_objects = []
foreach name, flags : tile_kernel_flags.get(host_machine.cpu_family(), {})
  tile_kernel_objects += static_library('tiles-' + name, 'product' / name + '.c',
    c_args: flags + unfuzzed_flags, include_directories: root_include,
    override_options: 'optimization=2').extract_all_objects(recursive: false)
endforeach

# These flags let loops with sqrtf() and comparisons become vector code; none changes a result.
bert_cpu_lib = static_library('bert_cpu', 'activation.c', 'attention.c', 'cpu.c',
  'cross_entropy.c', 'memory.c', 'norm.c', 'rows.c', 'update.c', 'vectors.c',
  'product/product.c', 'product/tiles.c', objects: tile_kernel_objects,
  c_args: ['-fno-math-errno', '-fno-trapping-math', '-fopenmp-simd'] + unfuzzed_flags,
  dependencies: [base_dep, openblas_dep], override_options: 'optimization=3')
