# The wheel's package. It has no links, so its copy of the library has no version in its name.
python = import('python').find_installation(pure: false)

install_subdir('gradsum', install_dir: python.get_install_dir(), install_tag: 'python-runtime',
  exclude_directories: ['__pycache__', 'torch/__pycache__', 'torch/_averaging/__pycache__',
    'torch/elastic/__pycache__', 'torch/horovod/__pycache__', 'keras/__pycache__',
    'tensorflow/__pycache__', 'tensorflow/_averaging/__pycache__', 'tensorflow/keras/__pycache__'])
shared_module('gradsum', kwargs: libgradsum_linkage,
  install: true, install_dir: python.get_install_dir() / 'gradsum')
