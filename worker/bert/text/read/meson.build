bert_read_sources = [files('lines.c', 'python.c', 'stream.c', 'whole.c'),
  embed.process('run_script.py')]
bert_read_deps = [zlib_dep,
  declare_dependency(compile_args: '-DIN_WHEEL=@0@'.format(get_option('wheel').to_int()))]
