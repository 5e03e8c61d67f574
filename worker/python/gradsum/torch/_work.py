"""What a call of the backend returns, for Python and for PyTorch's C++."""

# mypy: disable-error-code="override"

import contextlib
import functools
import math
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from gradsum._library import Error
from gradsum._tasks import threads
from gradsum.torch import _backward, _callbacks, _eager
from gradsum.torch._negotiation import Negotiated
from gradsum.torch._transfer import Transfer

_c10d: Any = torch._C._distributed_c10d

Pending = Transfer | Negotiated


@dataclass
class Started:
    """The transfers that one call has started."""

    transfers: Sequence[Pending]
    outputs: Sequence[Tensor]
    # Where its future is completed. Sends and receives have none: they end in any order.
    queue: _callbacks.Queue | None

    def wait(self, seconds: float = math.inf) -> bool:
        return self._each([transfer.wait for transfer in self.transfers], seconds)

    def order(self, seconds: float = math.inf) -> bool:
        return self._each([transfer.order for transfer in self.transfers], seconds)

    def follow(self) -> None:
        for transfer in self.transfers:
            (transfer.follow if isinstance(transfer, Transfer) else transfer.wait)()

    @staticmethod
    def _each(waits: list[Callable[[float], bool]], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        return all(wait(max(0, deadline - time.monotonic())) for wait in waits)

    def ordered_outputs(self) -> list[Tensor]:
        self.follow()
        return list(self.outputs)

    @property
    def device(self) -> torch.device:
        return self.outputs[0].device if self.outputs else torch.device("cpu")


@_eager.methods
class Work(dist.Work):
    """C++ calls only wait() and get_future(), and expects a finished future after wait()."""

    def __init__(self, name: str, started: Started, limit: float = math.inf) -> None:
        super().__init__()
        self.started = started
        self.is_deferred = False  # while its batch is open, wait() returns at once
        self._name = name
        self._limit = limit
        self._has_waited = False
        self._promise: _callbacks.Promise | None = None
        self._recorded: Future[Any] | None = None
        self._owner: dist.Work | None = None
        self._lock = threading.RLock()

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self.is_deferred:
            return True
        seconds = timeout.total_seconds() if timeout else self._limit
        # As under NCCL, a wait with a limit holds the host: nothing else could see it pass.
        wait = self.started.order if seconds == math.inf else self.started.wait
        if not _backward.interruptibly(wait, seconds):
            raise Error(f"timed out after {seconds:g} s waiting for a {self._name}")
        self._has_waited = True
        if self._promise:
            self._promise.complete()
        if self._recorded:
            self._recorded.wait()
        owner, self._owner = self._owner, None
        if owner:
            dist.Work.synchronize(owner)  # takes it off PyTorch's list of unfinished works
        return True

    def synchronize(self) -> None:
        self.wait()

    block_current_stream = synchronize

    def exception(self) -> Error | None:
        try:
            self.started.wait(0)
        except Error as error:
            return error
        return None

    def is_completed(self) -> bool:
        try:
            return self.started.wait(0)
        except Error:
            return True

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[Tensor]:
        self.wait()
        return list(self.started.outputs)

    def _source_rank(self) -> int:
        self.started.wait()
        sources = [getattr(transfer, "source", None) for transfer in self.started.transfers]
        if len(sources) != 1 or sources[0] is None:
            raise ValueError(f"only a recv has a source rank, not a {self._name}")
        return int(sources[0])

    source_rank = _source_rank

    def get_future(self) -> Future[list[Tensor]]:
        started = self.started
        if _backward.is_running() and started.queue:
            # DDP waits for futures in C++, on the host and deaf to Ctrl-C. This comes before that.
            _backward.at_end(functools.partial(_order, started))
        with self._lock:
            if not self._promise:
                self._promise = _callbacks.Promise(
                    started.queue, started.device, started.ordered_outputs
                )
        if self._has_waited:
            self._promise.complete()
        return self._promise.future

    def get_future_result(self) -> Future[int]:
        def result(started: Started = self.started) -> int:
            with contextlib.suppress(Error):
                started.wait()
                return int(_c10d.WorkResult.SUCCESS)
            return int(_c10d.WorkResult.COMM_ERROR)

        return _callbacks.Promise(None, torch.device("cpu"), result).future

    def end_record(self, record: object) -> None:
        """Ends the profiler's record with the operation, and from another thread, which makes the
        profiler show it beside the script's own work."""
        ended: Future[None] = Future()
        self._recorded = torch.ops.profiler._call_end_callbacks_on_jit_fut(record, ended)

        def end(started: Started = self.started) -> None:
            with contextlib.suppress(Error):
                started.follow()
            ended.set_result(None)

        threads.run(end)

    def for_cpp(self, *, is_listed: bool) -> dist.Work:
        """A work that keeps this one alive. Once Python has dropped this one, C++ would be left
        with the base class, whose wait() never ends."""
        owner: dist.Work = dist.ProcessGroup.barrier(_Carrier(self))
        if is_listed:
            self._owner = owner
        return owner


def _order(started: Started) -> None:
    _backward.interruptibly(started.order)


class _Carrier(dist.ProcessGroup):
    """PyTorch gives an owner to the work that a group's method returns to C++."""

    def __init__(self, work: Work) -> None:
        super().__init__(0, 1)  # type: ignore[call-arg, arg-type]
        self._work = work

    def barrier(self, opts: object = None) -> Work:
        return self._work


@functools.cache
def keep_reducers_works() -> None:
    """Under join(), DDP's forward pass hands a work to C++ and drops it."""
    hand_over = _c10d.Reducer._set_forward_pass_work_handle
    kept: weakref.WeakKeyDictionary[Any, dist.Work] = weakref.WeakKeyDictionary()

    def keep(reducer: Any, work: dist.Work, *rest: object) -> None:
        hand_over(reducer, work, *rest)
        kept[reducer] = work

    _c10d.Reducer._set_forward_pass_work_handle = _eager.function(keep)
