executable('faulty-bench', 'fault.c', link_args: '-Wl,--wrap=gradsum_push_pull',
  objects: bench_program.extract_all_objects(recursive: false),
  include_directories: public_include, dependencies: bench_deps)
