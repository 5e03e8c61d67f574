"""The backend's side of each of PyTorch's c10d operators."""

import contextlib
import functools
import math
import threading
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from torch import Tensor

from gradsum._group import Group
from gradsum._job import unheard
from gradsum._library import Error, Op
from gradsum._tasks import threads
from gradsum.torch import _callbacks, _sparse, _transfer
from gradsum.torch._buffer import Blocks
from gradsum.torch._work import Pending, Started, Work
from gradsum.torch.compression import Wire

Tensors = list[Tensor]
_Item = TypeVar("_Item")


class Reduction(NamedTuple):
    op: Op
    scale: float | Tensor | None = None


def _only(items: Sequence[_Item]) -> _Item:
    if len(items) != 1:
        raise ValueError(f"gradsum takes one tensor from each process, not {len(items)}")
    return items[0]


def _settle(transfer: Pending, seconds: float = math.inf) -> bool:
    """Whether it has ended."""
    with unheard(), contextlib.suppress(Error):  # the work reports it, as does every later call
        return transfer.wait(seconds)
    return True


class _Receives:
    """Those whose results must be copied into place. They end in any order, and the library waits
    for one operation at a time, so one thread waits for the oldest and looks in on the others."""

    SECONDS_BETWEEN_LOOKS = 0.02

    def __init__(self) -> None:
        self._pending: list[Pending] = []
        self._lock = threading.Lock()

    def add(self, transfer: Pending) -> None:
        with self._lock:
            self._pending.append(transfer)
            if len(self._pending) == 1:
                threads.run(self._watch)

    def _watch(self) -> None:
        while True:
            _settle(self._pending[0], self.SECONDS_BETWEEN_LOOKS)
            ended = {each for each in self._pending.copy() if _settle(each, 0)}
            with self._lock:
                self._pending = [each for each in self._pending if each not in ended]
                if not self._pending:
                    return


class Collectives:
    """One group's. A method that is named after an operator takes that operator's arguments."""

    def __init__(self, group: Group, name: str, wire: Wire, devices: Sequence[str]) -> None:
        self.group = group
        self.wire = wire
        self.devices = devices  # the types whose tensors are gradsum's
        self.count = 0
        self._queue = _callbacks.Queue(group.tasks, name)
        self._unsettled: dict[Pending, None] = {}
        self._receives = _Receives()
        self._batch: list[Work] | None = None

    def _started(self, transfers: Sequence[Pending], outputs: Sequence[Tensor]) -> Started:
        return Started(transfers, outputs, self._queue)

    def _allreduce(self, tensor: Tensor, how: Reduction) -> Pending:
        if not tensor.is_sparse:
            op, scale = how
            return _transfer.allreduce(self.group, tensor, tensor, op, wire=self.wire, scale=scale)
        if how.scale is not None:
            tensor.mul_(how.scale)
        return _sparse.allreduce(self.group, tensor, how.op)

    def _reduce_scatter(self, blocks: Blocks, output: Tensor, how: Reduction) -> Pending:
        op, scale = how
        return _transfer.reduce_scatter(self.group, blocks, output, op, self.wire, scale=scale)

    def allreduce(self, tensors: Tensors, how: Reduction) -> Started:
        return self.allreduce_coalesced([_only(tensors)], how)

    def allreduce_coalesced(self, tensors: Tensors, how: Reduction) -> Started:
        return self._started([self._allreduce(tensor, how) for tensor in tensors], tensors)

    def push_pull(self, named: dict[str, Tensor], op: Op, wire: Wire) -> Work:
        """For the DDP hook. It is no operator, and starts outside call order."""
        transfers = [
            _transfer.allreduce(self.group, tensor, tensor, op, name, wire=wire)
            for name, tensor in named.items()
        ]
        return Work("push_pull", self._started(transfers, list(named.values())))

    def reduce(self, tensors: Tensors, how: Reduction, root: int) -> Started:
        op, scale = how
        transfer = _transfer.reduce(self.group, _only(tensors), op, root, self.wire, scale=scale)
        return self._started([transfer], tensors)

    def broadcast(self, tensors: Tensors, root: int) -> Started:
        # PyTorch asks only for the same number of elements.
        transfer = _transfer.broadcast(self.group, _only(tensors), root, any_shape=True)
        return self._started([transfer], tensors)

    def allgather(self, outputs: list[Tensors], inputs: Tensors) -> Started:
        blocks = _only(outputs)
        return self._started([_transfer.allgather(self.group, _only(inputs), blocks)], blocks)

    def allgather_base(self, output: Tensor, tensor: Tensor) -> Started:
        return self.allgather_into_tensor_coalesced([output], [tensor])

    def allgather_into_tensor_coalesced(self, outputs: Tensors, inputs: Tensors) -> Started:
        pairs = list(zip(inputs, outputs, strict=True))
        return self._started([_transfer.allgather(self.group, *pair) for pair in pairs], outputs)

    def allgather_coalesced(self, by_rank: list[Tensors], inputs: Tensors) -> Started:
        if any(len(tensors) != len(inputs) for tensors in by_rank):
            raise ValueError(f"all_gather_coalesced needs {len(inputs)} outputs for each rank")
        transfers = [
            _transfer.allgather(self.group, tensor, [tensors[i] for tensors in by_rank])
            for i, tensor in enumerate(inputs)
        ]
        return self._started(transfers, [tensor for tensors in by_rank for tensor in tensors])

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], how: Reduction) -> Started:
        return self._started([self._reduce_scatter(_only(inputs), _only(outputs), how)], outputs)

    def reduce_scatter_base(self, output: Tensor, tensor: Tensor, how: Reduction) -> Started:
        return self.reduce_scatter_tensor_coalesced([output], [tensor], how)

    def reduce_scatter_tensor_coalesced(
        self, outputs: Tensors, inputs: Tensors, how: Reduction
    ) -> Started:
        pairs = list(zip(inputs, outputs, strict=True))
        return self._started([self._reduce_scatter(*pair, how) for pair in pairs], outputs)

    def gather(self, outputs: list[Tensors], inputs: Tensors, root: int) -> Started:
        blocks = _only(outputs) if outputs else []
        return self._started([_transfer.gather(self.group, _only(inputs), blocks, root)], blocks)

    def scatter(self, outputs: Tensors, inputs: list[Tensors], root: int) -> Started:
        blocks = _only(inputs) if inputs else []
        return self._started([_transfer.scatter(self.group, blocks, _only(outputs), root)], outputs)

    def alltoall(self, outputs: Tensors, inputs: Tensors) -> Started:
        return self._started([_transfer.all_to_all(self.group, inputs, outputs)], outputs)

    def alltoall_base(
        self, output: Tensor, tensor: Tensor, output_splits: list[int], input_splits: list[int]
    ) -> Started:
        transfer = _transfer.all_to_all(self.group, tensor, output, input_splits, output_splits)
        return self._started([transfer], [output])

    def barrier(self, _: Tensor) -> Started:
        return self._started([*self._unsettled, _transfer.barrier(self.group)], [])

    def send(self, tensors: Tensors, peer: int, tag: int) -> Started:
        return Started([_transfer.send(self.group, _only(tensors), peer, tag)], tensors, None)

    def recv(self, tensors: Tensors, peer: int | None, tag: int) -> Started:
        return Started([_transfer.recv(self.group, _only(tensors), peer, tag)], tensors, None)

    def recv_any_source(self, tensors: Tensors, tag: int) -> Started:
        return self.recv(tensors, None, tag)

    def track(self, work: Work, *, is_async: bool) -> None:
        self.count += 1
        if self._batch is not None:
            work.is_deferred = is_async = True
            self._batch.append(work)
        # The results must reach the caller's tensors even if nobody waits for the work.
        for transfer in work.started.transfers if is_async else ():
            if transfer.needs_wait and work.started.queue:
                self._unsettled[transfer] = None
                self.group.tasks.put(functools.partial(self._settle, transfer))
            elif transfer.needs_wait:
                self._receives.add(transfer)

    def _settle(self, transfer: Pending) -> None:
        _settle(transfer)
        self._unsettled.pop(transfer, None)

    def open_batch(self) -> None:
        """Operations still start at once, but nothing waits for them until the batch is closed."""
        self._batch = self._batch or []

    def stop_batching(self) -> list[Work]:
        works, self._batch = self._batch or [], None
        for work in works:
            work.is_deferred = False
        return works

    def close_batch(self) -> Work:
        if self._batch is None:
            raise Error("no batch of operations is open; one that is refused ends its batch")
        parts = [work.started for work in self.stop_batching()]
        transfers = [transfer for part in parts for transfer in part.transfers]
        outputs = [output for part in parts for output in part.outputs]
        queue = self._queue if all(part.queue for part in parts) else None
        return Work("batch of operations", Started(transfers, outputs, queue))
