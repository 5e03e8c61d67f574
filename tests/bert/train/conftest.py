"""Some stops are made under MPICH, which the launchers' tests know how to fetch."""

from launch.clusters.conftest import tools

__all__ = ["tools"]
