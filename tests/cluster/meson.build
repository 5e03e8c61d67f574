scenario_sources = files(
  'scenarios/groups.c', 'scenarios/main.c', 'scenarios/memory.c', 'scenarios/messages.c',
  'scenarios/mishaps.c',
  'scenarios/priority.c', 'scenarios/straggler.c', 'scenarios/sums.c', 'scenarios/wire.c')

# Linked to the shared library, as a user's program would be.
scenario = executable('scenario', scenario_sources, dependencies: [libgradsum_dep, math_dep])

executable('scenario-with-wrong-commands', 'wrong_commands.c',
  objects: scenario.extract_objects(scenario_sources), link_args: '-Wl,--wrap=local_send',
  dependencies: [libgradsum_static_dep, common_dep, math_dep])

executable('elastic-scenario', 'elastic_scenario.c', dependencies: [libgradsum_dep, base_dep])
executable('elastic-example', '../../examples/elastic.c', dependencies: libgradsum_dep)
