cuda_modules += {'bert_cuda': {
  'kernels': files('attention/flash.cu', 'attention/plain.cu', 'kernels/columns.cu',
    'kernels/cross_entropy.cu', 'kernels/norm.cu', 'kernels/rows.cu', 'kernels/update.cu'),
  'sources': files('backend.c', 'graphs.c', 'matmul.c', 'memory.c'),
  'libraries': ['cublasLt'],
  'dependencies': [base_dep],
}}
