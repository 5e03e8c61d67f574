"""gradsum for PyTorch.

Importing it registers the torch.distributed backend "gradsum". It also offers BytePS's API, so that
`import gradsum.torch as bps` can replace `import byteps.torch as bps`.
"""

from gradsum import _lifetime
from gradsum.torch import backend, cross_barrier, ops, parallel
from gradsum.torch.backend import HookState, allreduce_hook
from gradsum.torch.broadcasts import (
    broadcast_object,
    broadcast_optimizer_state,
    broadcast_parameters,
)
from gradsum.torch.compression import Compression, Wire
from gradsum.torch.ops import (
    allgather,
    barrier,
    broadcast,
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

__all__ = [
    "Compression",
    "DistributedOptimizer",
    "HookState",
    "Wire",
    "allgather",
    "allreduce_hook",
    "barrier",
    "broadcast",
    "broadcast_object",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "byteps_push_pull",
    "cross_barrier",
    "declare",
    "init",
    "is_initialized",
    "local_rank",
    "local_size",
    "ops",
    "parallel",
    "poll",
    "push_pull",
    "push_pull_async",
    "push_pull_async_inplace",
    "push_pull_inplace",
    "rank",
    "resume",
    "shutdown",
    "size",
    "suspend",
    "synchronize",
]

backend.register()
_lifetime.watch_exits()
