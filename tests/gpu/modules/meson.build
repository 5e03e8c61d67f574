# Every GPU module again, against the shim and the doubles. Name this folder in GRADSUM_MODULE_PATH.
foreach name, module : cuda_modules
  shared_library(name, module.get('sources', []),
    shim_compile.process(module.get('kernels', []), preserve_path_from: meson.project_source_root()),
    dependencies: [doubles_dep, module.get('dependencies', [])],
    name_prefix: '', link_language: 'cpp', gnu_symbol_visibility: 'hidden',
    override_options: doubles_options)
endforeach
