executable('relay', 'relay.c', dependencies: [base_dep, math_dep])
executable('telltale', 'telltale.c', dependencies: libgradsum_dep)
