"""Horovod's calls, which gradsum.torch offers."""
