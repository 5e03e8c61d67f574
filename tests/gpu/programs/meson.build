executable('gpu-scenario', 'main.c', 'collectives.c', 'failures.c', 'messages.c', 'shared.c',
  'streams.c', dependencies: [common_dep, baseline_dep, libgradsum_static_dep])

staging_rate_deps = [base_dep, libgradsum_static_dep, scheduler_dep]
executable('staging-rate', 'staging_rate.c', '../../../worker/cuda/gpu.c',
  dependencies: [staging_rate_deps, cudart_dep], link_language: 'cpp')
executable('staging-rate-on-doubles', 'staging_rate.c', '../../../worker/cuda/gpu.c',
  dependencies: [staging_rate_deps, doubles_dep])
