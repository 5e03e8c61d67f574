test('sum-convert', executable('test-sum-convert', 'test_convert.c',
  dependencies: [sum_dep, cmocka_dep]))

# test_kernels.py feeds these.
executable('sum-filter', 'filter.c', dependencies: sum_dep)

if cc.has_header('simde/x86/f16c.h')
  simde_kernel = static_library('sum-simde', '../../common/sum/avx512.c',
    c_args: '-Wno-psabi', include_directories: [root_include, 'simde'],
    override_options: ['optimization=1', 'b_sanitize=none'])
  # An object of the program's own takes the place of the library's.
  executable('sum-filter-simde', 'filter.c', c_args: '-DEMULATE_AVX512',
    objects: simde_kernel.extract_all_objects(recursive: false), dependencies: sum_dep)
endif

arm_cc = find_program('aarch64-linux-gnu-gcc', required: false)
if arm_cc.found()
  custom_target('sum-filter-aarch64', output: 'sum-filter-aarch64', build_by_default: true,
    input: ['filter.c', '../../common/sum/neon.c', sum_portable_sources],
    depend_files: sum_headers,
    command: [arm_cc, '-std=c11', '-D_GNU_SOURCE', '-O2', '-ffp-contract=off', '-Wall', '-Wextra',
      get_option('werror') ? ['-Werror'] : [], '-I', meson.project_source_root(), '-static',
      '@INPUT@', '-lm', '-o', '@OUTPUT@'])
endif
