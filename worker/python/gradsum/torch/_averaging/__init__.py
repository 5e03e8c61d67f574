"""What keeps replicas equal, for DistributedOptimizer, DistributedDataParallel and CrossBarrier.

Gradients leave during backward(), but that is only the fast path. Nothing has to notice what a
script does in between, because of a check in front of every optimizer's step(): ranks compare
digests of the gradients that it is about to apply, and average those that differ. Whenever they
communicate, they also compare where they are and with which tensors, and fail if that differs.
"""
