# Commands find their modules by a relative path, so that an installation can be moved.
bindir_to_libdir = run_command('realpath', '--canonicalize-missing', '--no-symlinks',
  '--relative-to', get_option('prefix') / get_option('bindir'),
  get_option('prefix') / get_option('libdir'), check: true).stdout().strip()

base_lib = static_library('base', 'cli.c', 'clock.c', 'log.c', 'parse.c', 'status.c',
  'descriptors.c', 'fifo.c', 'files.c', 'module.c', 'pages.c', 'printable.c', 'resources.c', 'thread.c',
  c_args: ['-DMODULE_BUILD_ROOT="@0@"'.format(meson.project_build_root()),
           '-DMODULE_BINDIR_TO_LIBDIR="@0@"'.format(bindir_to_libdir)],
  include_directories: root_include)
base_dep = declare_dependency(link_with: base_lib, include_directories: root_include,
  dependencies: [threads_dep, math_dep, dl_dep])
