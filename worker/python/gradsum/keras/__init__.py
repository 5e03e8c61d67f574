"""gradsum for Keras 3 on TensorFlow or PyTorch, and for tf-keras.

`gradsum.keras` can replace `byteps.keras` or `horovod.keras` in an import.
"""

from gradsum._membership import (
    declare,
    is_initialized,
    local_rank,
    local_size,
    rank,
    resume,
    shutdown,
    size,
    suspend,
)
from gradsum._process_sets import (
    ProcessSet,
    add_process_set,
    global_process_set,
    remove_process_set,
)
from gradsum._queries import (
    ccl_built,
    cross_rank,
    cross_size,
    cuda_built,
    ddl_built,
    gloo_built,
    gloo_enabled,
    is_homogeneous,
    mpi_built,
    mpi_enabled,
    mpi_threads_supported,
    nccl_built,
    rocm_built,
    start_timeline,
    stop_timeline,
    sycl_built,
)
from gradsum._reductions import Adasum, Average, Max, Min, Product, Sum
from gradsum.keras import callbacks
from gradsum.keras._version import backend as _backend
from gradsum.keras.collectives import (
    allgather,
    allreduce,
    broadcast,
    broadcast_global_variables,
    push_pull,
    reducescatter,
)
from gradsum.keras.optimizer import DistributedOptimizer, load_model

init = _backend.plugin.init
Compression = _backend.plugin.Compression
allgather_object = _backend.plugin.allgather_object
broadcast_object = _backend.plugin.broadcast_object
allow_different_weights = _backend.allow_different_weights
broadcast_variables = _backend.broadcast_variables

__all__ = [
    "Adasum",
    "Average",
    "Compression",
    "DistributedOptimizer",
    "Max",
    "Min",
    "ProcessSet",
    "Product",
    "Sum",
    "add_process_set",
    "allgather",
    "allgather_object",
    "allow_different_weights",
    "allreduce",
    "broadcast",
    "broadcast_global_variables",
    "broadcast_object",
    "broadcast_variables",
    "callbacks",
    "ccl_built",
    "cross_rank",
    "cross_size",
    "cuda_built",
    "ddl_built",
    "declare",
    "global_process_set",
    "gloo_built",
    "gloo_enabled",
    "init",
    "is_homogeneous",
    "is_initialized",
    "load_model",
    "local_rank",
    "local_size",
    "mpi_built",
    "mpi_enabled",
    "mpi_threads_supported",
    "nccl_built",
    "push_pull",
    "rank",
    "reducescatter",
    "remove_process_set",
    "resume",
    "rocm_built",
    "shutdown",
    "size",
    "start_timeline",
    "stop_timeline",
    "suspend",
    "sycl_built",
]
