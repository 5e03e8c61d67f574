gpu_device_kernels = files('trap.cu')
gpu_device_sources = files('device.c', 'driver.c', 'flags.c', 'launcher.c', 'mirrors.c', 'tickets.c')
