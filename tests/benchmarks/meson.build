executable('idle-worker', 'idle.c', include_directories: public_include,
  dependencies: libgradsum_static_dep)
