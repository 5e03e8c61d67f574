bert_input_sources = [
  files('chunk.c', 'pool.c', 'inputs.c', 'meter.c', 'pass.c',
    'formats/articles.c', 'formats/csv.c', 'formats/format.c', 'formats/header.c',
    'formats/reader.c', 'formats/records.c', 'formats/tables.c'),
  embed.process('formats/read_tables.py')]
bert_input_deps = [csv_dep]
