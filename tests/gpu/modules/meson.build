# Every GPU module again, against the shim and the doubles. Name this folder in GRADSUM_MODULE_PATH.
foreach name, module : cuda_modules
  kernels = []
  foreach kernel : module.get('kernels', [])
    kernels += shim_compile.process(kernel, preserve_path_from: meson.project_source_root())
  endforeach
  shared_library(name, kernels, module.get('sources', []),
    dependencies: [doubles_dep, module.get('dependencies', [])],
    name_prefix: '', link_language: 'cpp', gnu_symbol_visibility: 'hidden',
    override_options: doubles_options)
endforeach
