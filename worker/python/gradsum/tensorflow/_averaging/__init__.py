"""Averages gradients for the tape and the optimizers.

`averager` adds the nodes to a graph, and `round` is what those run. `analysis` reads the graph, and
`weights` compares the ranks' variables.
"""
