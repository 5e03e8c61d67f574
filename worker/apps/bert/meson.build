openblas_dep = dependency('openblas', required: get_option('bert'))
utf8proc_dep = dependency('libutf8proc', required: get_option('bert'))
jansson_dep = dependency('jansson', required: get_option('bert'))
xxhash_dep = dependency('libxxhash', required: get_option('bert'))
yaml_dep = dependency('yaml-0.1', required: get_option('bert'))
zlib_dep = dependency('zlib', required: get_option('bert'))
archive_dep = dependency('libarchive', required: get_option('bert'))
magic_dep = dependency('libmagic', required: get_option('bert'))
csv_dep = cc.find_library('csv', has_headers: 'csv.h', required: get_option('bert'))
have_bert = true
foreach each : [openblas_dep, utf8proc_dep, jansson_dep, xxhash_dep, yaml_dep, zlib_dep,
                archive_dep, magic_dep, csv_dep]
  have_bert = have_bert and each.found()
endforeach
if not have_bert
  subdir_done()
endif

# Among a library's sources, embed.process('a.py') defines that file's text as `const char a_py[]`.
embed = generator(find_program('embed'), output: '@PLAINNAME@.c', arguments: '@INPUT@', capture: true)

# Each folder declares a dependency: bert_model_dep (the model with its back ends), bert_text_dep,
# bert_data_dep, bert_hub_dep, bert_presets_dep and bert_train_dep.
subdir('cpu')
subdir('cuda')
subdir('model')
subdir('text')
subdir('data')
subdir('hub')
subdir('presets')
subdir('train')

executable('gradsum-bert', 'main.c', dependencies: bert_train_dep, install: true)
