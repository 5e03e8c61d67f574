subdir('modules')

# What programs link, whichever modules are built.
baseline_deps = [common_dep, launcher_dep, libgradsum_static_dep, sum_dep]
baseline_dep = declare_dependency(dependencies: baseline_deps,
  link_with: static_library('baseline', 'baseline.c', 'launch.c', 'queue.c',
    dependencies: baseline_deps))
