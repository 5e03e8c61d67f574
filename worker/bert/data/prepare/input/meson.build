bert_input_sources = files('chunk.c', 'crew.c', 'inputs.c', 'meter.c', 'pass.c', 'records.c')
bert_input_deps = [zlib_dep]
