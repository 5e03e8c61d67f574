subdir('cli')

if not get_option('wheel')
  foreach folder : ['kubernetes', 'slurm']
    install_subdir(folder, install_dir: get_option('datadir') / 'gradsum')
  endforeach
  subdir('systemd')
endif
