install_data('bert.yaml', install_dir: get_option('datadir') / 'gradsum', install_tag: 'runtime')

# The same file is built in, so that --config needs no path on any machine.
shipped_presets = import('fs').read('bert.yaml')
bert_presets_lib = static_library('bert_presets',
  'command.c', 'nearest.c', 'options.c', 'presets.c',
  'yaml/merge.c', 'yaml/scalar.c', 'yaml/tree.c',
  configure_file(input: 'shipped.c.in', output: 'shipped.c', configuration: {
    'TEXT': shipped_presets.replace('\\', '\\\\').replace('"', '\\"').replace('\n', '\\n')}),
  dependencies: [bert_text_dep, jansson_dep, yaml_dep])
bert_presets_dep = declare_dependency(link_with: bert_presets_lib)
