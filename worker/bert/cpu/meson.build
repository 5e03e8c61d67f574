# These flags let loops with sqrtf() and comparisons become vector code; none changes a result.
bert_cpu_lib = static_library('bert_cpu', 'activation.c', 'attention.c', 'cpu.c',
  'cross_entropy.c', 'norm.c', 'rows.c', 'update.c', 'vectors.c',
  c_args: ['-fno-math-errno', '-fno-trapping-math', '-fopenmp-simd'],
  dependencies: [base_dep, openblas_dep], override_options: 'optimization=3')
