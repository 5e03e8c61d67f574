bert_read_sources = files('lines.c', 'stream.c', 'whole.c')
bert_read_deps = [zlib_dep]
