subdir('read')
bert_text_lib = static_library('bert_text', bert_read_sources,
  'array.c', 'characters.c', 'guess.c', 'splitter.c', 'trie.c', 'vocabulary.c', 'words.c',
  'added/matcher.c', 'added/tokens.c',
  'learn/learn.c', 'learn/pairs.c', 'learn/tally.c',
  dependencies: [base_dep, bert_read_deps, utf8proc_dep, xxhash_dep])
bert_text_dep = declare_dependency(link_with: bert_text_lib, dependencies: base_dep)
