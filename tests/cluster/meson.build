# Linked to the shared library, as a user's program would be.
executable('scenario',
  'scenarios/main.c', 'scenarios/memory.c', 'scenarios/mishaps.c', 'scenarios/priority.c',
  'scenarios/straggler.c', 'scenarios/sums.c', 'scenarios/wire.c',
  dependencies: [libgradsum_dep, math_dep])
