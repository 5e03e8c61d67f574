install_data('bert.yaml', install_dir: get_option('datadir') / 'gradsum', install_tag: 'runtime')

# The same file is built in, so that --config needs no path on any machine.
bert_presets_lib = static_library('bert_presets', embed.process('bert.yaml'),
  'command.c', 'load.c', 'nearest.c', 'options.c', 'presets.c',
  dependencies: [bert_text_dep, jansson_dep, yaml_dep])
bert_presets_dep = declare_dependency(link_with: bert_presets_lib)
