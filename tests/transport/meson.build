# Its run over verbs needs a device, so test_verbs.py starts that one.
conformance = executable('conformance', 'conformance.c', dependencies: [common_dep, cmocka_dep])
foreach transport : ['tcp', 'encrypted', 'shm']
  test('conformance-' + transport, conformance, args: transport)
endforeach

if has_verbs
  test('addressing', executable('test-addressing', 'test_addressing.c',
    link_args: '-Wl,--wrap=ibv_load', dependencies: [common_dep, cmocka_dep]))
endif

test('choice', executable('test-choice', 'test_choice.c',
  dependencies: [common_dep, cmocka_dep, dependency('hwloc')]), args: files('dgx.xml'))

test('tcp', executable('test-tcp', 'test_tcp.c', dependencies: [common_dep, cmocka_dep]))

test('encrypted', executable('test-encrypted', 'test_encrypted.c',
  dependencies: [common_dep, cmocka_dep]))

test('placement', executable('test-placement', 'test_placement.c',
  dependencies: [common_dep, cmocka_dep]))
