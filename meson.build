project('gradsum', 'c',
  version: '0.1.0',
  meson_version: '>=1.0',
  default_options: ['c_std=c11', 'buildtype=debugoptimized', 'warning_level=2'])

cc = meson.get_compiler('c')

# Sums must give the same bits on every CPU, so the compiler may not fuse a multiply and an add.
add_project_arguments(
  '-D_GNU_SOURCE', '-DGRADSUM_VERSION_STRING="@0@"'.format(meson.project_version()),
  '-ffp-contract=off', '-fvisibility=hidden',
  '-Wshadow', '-Wstrict-prototypes', '-Wmissing-prototypes', '-Wvla',
  language: 'c')

# tests/fuzz/run builds with this flag. Arithmetic kernels parse nothing, and keep only ASan there,
# since clang takes minutes to put the rest into them.
has_libfuzzer = get_option('c_args').contains('-fsanitize=fuzzer-no-link')
unfuzzed_flags = has_libfuzzer ? ['-fno-sanitize=undefined,fuzzer-no-link'] : []

root_include = include_directories('.')
threads_dep = dependency('threads')
math_dep = cc.find_library('m')
dl_dep = cc.find_library('dl')

subdir('proto')
subdir('common/base')
subdir('common/settings')
subdir('common/launch')
subdir('common/sum')
subdir('common')
subdir('scheduler')
subdir('server')

# What a wheel holds as data lands in the environment's prefix, beside bin/.
module_dir = get_option('wheel') ? get_option('datadir') / 'lib/gradsum' : get_option('libdir') / 'gradsum'

# Folders under worker/ add their GPU modules to this, and worker/cuda builds them all.
cuda_modules = {}
subdir('worker')
subdir('deploy')
subdir('worker/cuda')

cmocka_dep = dependency('cmocka', required: get_option('tests'))
if cmocka_dep.found()
  subdir('tests')
endif
