foreach name : ['auth', 'voter', 'lane', 'quotas', 'shares']
  test(name, executable('test-' + name, 'test_@0@.c'.format(name),
    dependencies: [libgradsum_static_dep, common_dep, cmocka_dep]))
endforeach
