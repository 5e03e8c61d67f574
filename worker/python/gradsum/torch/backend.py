"""The torch.distributed backend "gradsum"."""

# PyTorch overloads the methods of a group, but calls each in one way.
# mypy: disable-error-code="override, assignment"

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future
from torch.utils._pytree import tree_leaves

from gradsum import _lifetime
from gradsum._group import Group
from gradsum._library import Error, Op
from gradsum.torch import _backward, _callbacks, _other_backends, _rendezvous, _transfer
from gradsum.torch._transfer import Transfer
from gradsum.torch.compression import EXACT, Wire

NAME = "gradsum"

_OPS = {"SUM": Op.SUM, "AVG": Op.MEAN, "MIN": Op.MIN, "MAX": Op.MAX}


class Work(dist.Work):
    def __init__(
        self, group: Group, group_name: str, transfer: Transfer, outputs: list[Tensor], limit: float
    ) -> None:
        super().__init__()
        self._group = group
        self._group_name = group_name
        self._transfer = transfer
        self._outputs = outputs
        self._limit = limit
        self._future: Future[list[Tensor]] | None = None
        self._lock = threading.RLock()

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = timeout.total_seconds() if timeout else self._limit
        if not self._transfer.wait(seconds):
            raise Error(f"timed out after {seconds:g} s waiting for a {self._transfer.name}")
        return True

    def synchronize(self) -> None:
        self.wait()

    def exception(self) -> Error | None:
        try:
            self._transfer.wait(0)
        except Error as error:
            return error
        return None

    def is_completed(self) -> bool:
        try:
            return self._transfer.wait(0)
        except Error:
            return True

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def get_future(self) -> Future[list[Tensor]]:
        if _backward.is_running():
            # DDP waits for futures in C++, deaf to Ctrl-C. This wait comes before that one.
            _backward.at_end(functools.partial(_backward.wait, self._transfer))
        with self._lock:
            if self._future is None:
                wait = functools.partial(_outcome, self._transfer, self._outputs)
                self._future = _callbacks.make_future(
                    self._group, self._group_name, self._transfer.device, wait
                )
            return self._future


def _outcome(transfer: Transfer, outputs: list[Tensor]) -> list[Tensor]:
    transfer.wait()
    return outputs


def _only(items: Sequence[Any]) -> Any:
    if len(items) != 1:
        raise NotImplementedError(f"gradsum takes one tensor from each process, not {len(items)}")
    return items[0]


def _op(opts: Any) -> Op:
    """`opts` is a collective's options, or the operation itself."""
    op = getattr(opts, "reduceOp", opts)
    name = "SUM" if op is None else getattr(op, "op", op).name
    if name not in _OPS:
        raise NotImplementedError(f"gradsum does not support ReduceOp.{name}")
    return _OPS[name]


def _root(opts: Any) -> int:
    return int(getattr(opts, "rootRank", opts or 0))


def _refusal(name: str) -> Callable[..., NoReturn]:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise NotImplementedError(f"the gradsum backend does not support {name}")

    return refuse


class ProcessGroup(dist.ProcessGroup):
    """PyTorch calls these methods from Python and from C++. Each starts a collective."""

    supports_splitting = supports_coalescing = False

    def __init__(self, group: Group, name: str, wire: Wire, *, is_default: bool) -> None:
        super().__init__(group.rank, group.size)  # type: ignore[call-arg, arg-type]
        self._group = group
        self._name = name
        self._wire = wire
        self._description = "undefined"
        self._is_default = is_default
        self._unsettled: dict[Transfer, None] = {}

    def _work(self, transfer: Transfer, outputs: Sequence[Tensor], opts: Any) -> Work:
        if transfer.needs_wait and getattr(opts, "asyncOp", True):
            # The results must reach the caller's tensors even if nobody waits for the work.
            self._unsettled[transfer] = None
            self._group.tasks.put(functools.partial(self._settle, transfer))
        timeout = getattr(opts, "timeout", timedelta()).total_seconds()
        limit = timeout if timeout > 0 else math.inf
        return Work(self._group, self._name, transfer, list(outputs), limit)

    def _settle(self, transfer: Transfer) -> None:
        with contextlib.suppress(Error):  # the work reports it, as does every later call
            transfer.wait()
        self._unsettled.pop(transfer, None)

    def _allreduce(self, tensor: Tensor, opts: Any) -> Transfer:
        return _transfer.allreduce(self._group, tensor, tensor, _op(opts), wire=self._wire)

    def _reduce_scatter(self, blocks: _transfer.Blocks, output: Tensor, opts: Any) -> Transfer:
        return _transfer.reduce_scatter(self._group, blocks, output, _op(opts), self._wire)

    def allreduce(self, tensors: Tensor | list[Tensor], opts: Any = None) -> Work:
        tensor = tensors if isinstance(tensors, Tensor) else _only(tensors)
        return self._work(self._allreduce(tensor, opts), [tensor], opts)

    def reduce(self, tensors: list[Tensor], opts: Any = None) -> Work:
        transfer = _transfer.reduce(self._group, _only(tensors), _op(opts), _root(opts), self._wire)
        return self._work(transfer, tensors, opts)

    def broadcast(self, tensors: Tensor | list[Tensor], opts: Any = None) -> Work:
        tensor = tensors if isinstance(tensors, Tensor) else _only(tensors)
        # PyTorch asks only for the same number of elements.
        transfer = _transfer.broadcast(self._group, tensor, _root(opts), any_shape=True)
        return self._work(transfer, [tensor], opts)

    def allgather(self, outputs: Any, tensors: Any, opts: Any = None) -> Work:
        if not isinstance(tensors, Tensor):
            outputs, tensors = _only(outputs), _only(tensors)
        return self._work(_transfer.allgather(self._group, tensors, outputs), outputs, opts)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self._work(_transfer.allgather(self._group, tensor, output), [output], opts)

    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        return self._work(self._reduce_scatter(_only(inputs), _only(outputs), opts), outputs, opts)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self._work(self._reduce_scatter(tensor, output, opts), [output], opts)

    def gather(self, outputs: Any, tensors: Any, opts: Any = None) -> Work:
        blocks = _only(outputs) if outputs else []
        transfer = _transfer.gather(self._group, _only(tensors), blocks, _root(opts))
        return self._work(transfer, blocks, opts)

    def scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        blocks = _only(inputs) if inputs else []
        transfer = _transfer.scatter(self._group, blocks, _only(outputs), _root(opts))
        return self._work(transfer, outputs, opts)

    # DTensor and the functional collectives make even a single call in these forms.

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> Work:
        transfers = [self._allreduce(each, opts) for each in tensors]
        return self._joint_work(transfers, tensors, opts)

    def all_gather_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        pairs = zip(inputs, outputs, strict=True)
        transfers = [_transfer.allgather(self._group, *pair) for pair in pairs]
        return self._joint_work(transfers, outputs, opts)

    def reduce_scatter_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        pairs = zip(inputs, outputs, strict=True)
        transfers = [self._reduce_scatter(blocks, output, opts) for blocks, output in pairs]
        return self._joint_work(transfers, outputs, opts)

    def _joint_work(self, transfers: list[Transfer], outputs: Sequence[Tensor], opts: Any) -> Work:
        last = transfers.pop() if transfers else _transfer.barrier(self._group)
        last.earlier = transfers
        return self._work(last, outputs, opts)

    def barrier(self, opts: Any = None) -> Work:
        transfer = _transfer.barrier(self._group)
        transfer.earlier = list(self._unsettled)
        return self._work(transfer, [], opts)

    # The names that PyTorch used up to 2.12.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    send = _refusal("send")
    recv = recv_anysource = _refusal("recv")
    alltoall = _refusal("all_to_all")
    alltoall_base = all_to_all_single = _refusal("all_to_all_single")
    allgather_coalesced = _refusal("all_gather_coalesced")
    _start_coalescing = _end_coalescing = _refusal("coalescing")
    monitored_barrier = _refusal("monitored_barrier")
    split_group = _refusal("split_group")
    merge_remote_group = _refusal("merge_remote_group")
    set_timeout = _refusal("set_timeout")

    def shutdown(self) -> None:
        """Only the default group, which PyTorch ends last, waits for the other ranks. Waiting in
        any other could keep this rank from telling a peer elsewhere that it is leaving."""
        _lifetime.leave(self._group)
        if self._is_default and self._group.job.is_leaving:
            self._group.job.wait_until_left()

    def abort(self) -> None:
        self._group.job.leave("its process group was aborted")

    @property
    def library_group(self) -> Group:
        return self._group

    def getBackendName(self) -> str:
        return NAME

    def _get_backend(self, device: torch.device) -> Any:
        return self

    def _set_group_name(self, name: str) -> None:
        self._name = name

    def _set_group_desc(self, desc: str) -> None:
        self._description = desc

    @property
    def group_name(self) -> Any:
        return self._name

    @property
    def group_desc(self) -> str:
        return self._description


class SharedProcessGroup(ProcessGroup):
    """A group like "cpu:gloo,cuda:gradsum". PyTorch makes ours the whole group, so it is for us to
    pass on the tensors of the other backends."""

    others: dict[str, dist.ProcessGroup]  # by the type of device

    def _get_backend(self, device: torch.device) -> Any:
        other = self.others.get(device.type)
        return other._get_backend(device) if other else self

    def shutdown(self) -> None:
        for other in self.others.values():
            other.shutdown()
        super().shutdown()

    def abort(self) -> None:
        for other in self.others.values():
            other.abort()
        super().abort()


def _routed(name: str) -> Callable[..., Any]:
    def call(group: SharedProcessGroup, *arguments: Any, **keywords: Any) -> Any:
        tensors = (leaf for leaf in tree_leaves((arguments, keywords)) if isinstance(leaf, Tensor))
        device = next((tensor.device.type for tensor in tensors), "cpu")
        if other := group.others.get(device):
            return getattr(other, name)(*arguments, **keywords)
        return getattr(ProcessGroup, name)(group, *arguments, **keywords)

    return call


_ROUTED = """
    allreduce allreduce_coalesced reduce broadcast gather scatter send recv recv_anysource
    allgather allgather_coalesced all_gather_single all_gather_single_coalesced _allgather_base
    allgather_into_tensor_coalesced reduce_scatter reduce_scatter_single _reduce_scatter_base
    reduce_scatter_single_coalesced reduce_scatter_tensor_coalesced alltoall alltoall_base
    all_to_all_single monitored_barrier
"""
for _name in _ROUTED.split():
    setattr(SharedProcessGroup, _name, _routed(_name))


def _wire_from(pg_options: object) -> Wire:
    """Other backends' options are passed over, but not what was surely meant as a format."""
    if isinstance(pg_options, Wire):
        return pg_options
    if isinstance(pg_options, str) or hasattr(pg_options, "compress"):
        raise TypeError(f'pg_options must be like gradsum.torch.Wire("bf16"), not {pg_options!r}')
    return EXACT


def _join(options: Any) -> Group:
    ranks = list(options.global_ranks_in_group)  # none for the default group
    rendezvous = _rendezvous.Rendezvous(
        options.store,
        options.group_rank,
        options.group_size,
        options.timeout.total_seconds(),
        options.group_id,
        has_all=not ranks or ranks == list(range(dist.get_world_size())),
    )
    # Every member is in the default group's job, with its rank, so none needs to be asked.
    if ranks and isinstance(default := dist.group.WORLD, ProcessGroup):
        job = default.library_group.job
        return _rendezvous.join_within(job, ranks, rendezvous.name, rendezvous.timeout)
    return _rendezvous.join(rendezvous)


def _create(options: Any, pg_options: object) -> ProcessGroup:
    wire = _wire_from(pg_options)
    others = _other_backends.create(options, pg_options, NAME)
    _backward.listen_for_interrupts()
    kind = SharedProcessGroup if others else ProcessGroup
    group = kind(
        _join(options), options.group_id, wire, is_default=not options.global_ranks_in_group
    )
    if isinstance(group, SharedProcessGroup):
        group.others = others
    return group


def register() -> None:
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])
