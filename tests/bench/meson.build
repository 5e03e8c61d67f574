wrapped = []
foreach call : ['push_pull', 'reduce', 'reduce_scatter', 'broadcast', 'allgather', 'all_to_all']
  wrapped += '-Wl,--wrap=gradsum_' + call
endforeach
executable('faulty-bench', 'fault.c', link_args: wrapped,
  objects: bench_program.extract_all_objects(recursive: false),
  include_directories: public_include, dependencies: bench_deps)
