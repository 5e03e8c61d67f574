"""gradsum for PyTorch.

Importing it registers the torch.distributed backend "gradsum". It also offers BytePS's API and
much of Horovod's, so that `import gradsum.torch as bps` can replace `import byteps.torch as bps`.
"""

from gradsum.torch import _spare_servers, backend, cross_barrier, ops, parallel
from gradsum.torch._averaging.agreement import allow_different_weights
from gradsum.torch.broadcasts import (
    allgather_object,
    broadcast_object,
    broadcast_optimizer_state,
    broadcast_parameters,
)
from gradsum.torch.compression import Compression, Wire
from gradsum.torch.hook import HookState, allreduce_hook
from gradsum.torch.horovod import (
    Average,
    Max,
    Min,
    Sum,
    allgather,
    allreduce,
    allreduce_,
    allreduce_async,
    allreduce_async_,
    broadcast,
    broadcast_,
    ccl_built,
    cross_rank,
    cross_size,
    cuda_built,
    ddl_built,
    gloo_built,
    gloo_enabled,
    mpi_built,
    mpi_enabled,
    mpi_threads_supported,
    nccl_built,
    rocm_built,
)
from gradsum.torch.ops import (
    barrier,
    byteps_push_pull,
    declare,
    init,
    is_initialized,
    local_rank,
    local_size,
    poll,
    push_pull,
    push_pull_async,
    push_pull_async_inplace,
    push_pull_inplace,
    rank,
    resume,
    shutdown,
    size,
    suspend,
    synchronize,
)
from gradsum.torch.optimizer import DistributedOptimizer
from gradsum.torch.sync_batch_norm import SyncBatchNorm

__all__ = [
    "Average",
    "Compression",
    "DistributedOptimizer",
    "HookState",
    "Max",
    "Min",
    "Sum",
    "SyncBatchNorm",
    "Wire",
    "allgather",
    "allgather_object",
    "allow_different_weights",
    "allreduce",
    "allreduce_",
    "allreduce_async",
    "allreduce_async_",
    "allreduce_hook",
    "barrier",
    "broadcast",
    "broadcast_",
    "broadcast_object",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "byteps_push_pull",
    "ccl_built",
    "cross_barrier",
    "cross_rank",
    "cross_size",
    "cuda_built",
    "ddl_built",
    "declare",
    "gloo_built",
    "gloo_enabled",
    "init",
    "is_initialized",
    "local_rank",
    "local_size",
    "mpi_built",
    "mpi_enabled",
    "mpi_threads_supported",
    "nccl_built",
    "ops",
    "parallel",
    "poll",
    "push_pull",
    "push_pull_async",
    "push_pull_async_inplace",
    "push_pull_inplace",
    "rank",
    "resume",
    "rocm_built",
    "shutdown",
    "size",
    "suspend",
    "synchronize",
]

backend.register()
_spare_servers.watch_default_group()
