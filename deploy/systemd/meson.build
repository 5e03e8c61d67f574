# systemd looks here under /usr and /usr/local, whatever libdir is.
unit_dir = 'lib/systemd/system'

install_data('gradsum-secret@.service', install_dir: unit_dir)
foreach role : ['scheduler', 'server', 'worker']
  unit = 'gradsum-' + role + '@.service'
  configure_file(input: unit + '.in', output: '@BASENAME@', install_dir: unit_dir,
    configuration: {'bindir': get_option('prefix') / get_option('bindir')})
endforeach
