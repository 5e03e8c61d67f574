# Each folder declares its own test programs.
subdir('settings')
subdir('gpu')
subdir('sum')
subdir('launch')
subdir('model')
subdir('cluster')
subdir('bench')
subdir('benchmarks')
