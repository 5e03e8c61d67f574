bert_output_sources = files('events.c', 'metrics.c', 'output.c', 'progress.c')
bert_output_deps = []
