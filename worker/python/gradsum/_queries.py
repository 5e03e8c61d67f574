"""Horovod's questions about the job and the build."""

import warnings

from gradsum import _membership
from gradsum._library import has_gpu_module


def cross_size() -> int:
    """The number of machines."""
    return _membership.size() // _membership.local_size()


def cross_rank() -> int:
    return _membership.rank() // _membership.local_size()


def is_homogeneous() -> bool:
    """Every machine of a job has the same number of ranks."""
    return True


def _not_used(verbose: bool = False) -> bool:
    """gradsum's collectives use none of these libraries."""
    return False


def nccl_built(verbose: bool = False) -> bool:
    """Whether gradsum was built for GPUs, between which it sums with NCCL."""
    return has_gpu_module()


cuda_built = nccl_built
mpi_built = gloo_built = ccl_built = ddl_built = rocm_built = sycl_built = _not_used
mpi_enabled = gloo_enabled = mpi_threads_supported = _not_used


def start_timeline(file_path: str, mark_cycles: bool = False) -> None:
    """gradsum's traces are asked for when the job starts, so this only warns."""
    warnings.warn(
        f"gradsum writes no timeline to {file_path}; for a trace, set BYTEPS_TRACE_ON=1",
        stacklevel=2,
    )


def stop_timeline() -> None:
    """Has no effect."""
