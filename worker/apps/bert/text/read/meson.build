bert_read_sources = [files('binary.c', 'lines.c', 'python.c', 'stream.c'),
  embed.process('run_script.py')]
bert_read_deps = [archive_dep, magic_dep, zlib_dep, dependency('iconv'),
  declare_dependency(compile_args: '-DIN_WHEEL=@0@'.format(get_option('wheel').to_int()))]
