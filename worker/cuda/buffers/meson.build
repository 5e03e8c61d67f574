cuda_modules += {'buffers': {'sources': files('buffers.c', '../gpu.c'), 'dependencies': [base_dep]}}
