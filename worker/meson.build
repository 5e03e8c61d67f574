public_include = include_directories('include')
install_headers('include/gradsum.h')
subdir('bert')
subdir('daemon')
