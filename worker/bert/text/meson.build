bert_text_lib = static_library('bert_text',
  'array.c', 'characters.c', 'command.c', 'lines.c', 'stream.c', 'trie.c', 'vocabulary.c',
  'whole.c', 'words.c', 'learn/learn.c', 'learn/pairs.c', 'learn/tally.c',
  dependencies: [base_dep, utf8proc_dep, xxhash_dep, zlib_dep])
bert_text_dep = declare_dependency(link_with: bert_text_lib, dependencies: base_dep)
