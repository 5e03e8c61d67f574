test('pinning', executable('test-pinning', 'test_pinning.c',
  dependencies: [base_dep, pinning_dep, cmocka_dep]))

# Built as libcuda.so.1, for tests to put on LD_LIBRARY_PATH.
shared_module('cuda.so', 'driver_double.c', name_suffix: '1', override_options: ['b_sanitize=none'])
test('resources', executable('test-resources', 'test_resources.c',
  dependencies: [base_dep, cmocka_dep]))
