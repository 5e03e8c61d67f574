test('settings', executable('test-settings', 'test_settings.c',
  dependencies: [settings_dep, cmocka_dep]))
test('launchers', executable('test-launchers', 'test_launchers.c',
  dependencies: [settings_dep, cmocka_dep]))

# docs/reference/settings.md is this program's output.
executable('print-settings-manual', 'print_manual.c', dependencies: settings_dep)
