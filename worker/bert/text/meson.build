bert_text_lib = static_library('bert_text',
  'array.c', 'characters.c', 'command.c', 'trie.c', 'vocabulary.c', 'words.c',
  'learn/learn.c', 'learn/pairs.c', 'learn/tally.c',
  'read/lines.c', 'read/stream.c', 'read/whole.c',
  dependencies: [base_dep, utf8proc_dep, xxhash_dep, zlib_dep])
bert_text_dep = declare_dependency(link_with: bert_text_lib, dependencies: base_dep)
