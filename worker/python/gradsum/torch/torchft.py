"""A process group for torchft's Manager. Importing this needs torchft.

torchft's DDP does not survive an allreduce that raises. So, as with NCCL, one that fails seems to
end well, and the Manager learns of it from errored() before it commits the step.
"""

# mypy: disable-error-code="override"

import contextlib
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Store
from torch.futures import Future
from torchft.process_group import ProcessGroupWrapper

from gradsum._library import Error
from gradsum.torch import backend


class _Sum(dist.Work):
    def __init__(self, tensors: list[Tensor], finish: Callable[[], None]) -> None:
        super().__init__()
        self._tensors, self._finish = tensors, finish

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._finish()
        return True

    synchronize = block_current_stream = wait  # type: ignore[assignment]

    def get_future(self) -> Future[list[Tensor]]:
        """The Manager counts on callbacks that run at once, unlike those of gradsum's futures."""
        self._finish()
        devices: list[Any] = [each.device for each in self._tensors if each.is_cuda]
        future: Future[list[Tensor]] = Future(devices=devices or None)
        future.set_result(self._tensors)
        return future


class ProcessGroupGradsum(ProcessGroupWrapper):  # type: ignore[misc]
    """In place of ProcessGroupGloo or ProcessGroupNCCL. Each quorum is a job of its own."""

    _failure: Error | None = None

    def _create_pg(self, store: Store, rank: int, world_size: int) -> backend.ProcessGroup:
        group = backend.create_apart(store, rank, world_size, self._timeout, "torchft")
        # Whether a replica has succeeded is for torchft to say, even if another one was lost.
        group.library_group.job.ignore_failure_at_exit()
        self._failure = None
        return group

    def allreduce(self, tensors: list[Tensor], opts: object) -> dist.Work:
        group, work = self.parent, None
        with self._noting_failure(group):
            work = group.allreduce(tensors, opts)

        def finish() -> None:
            with self._noting_failure(group):
                if work is not None:
                    work.wait(self._timeout)  # with a limit, a failure never stops the GPU

        return _Sum(tensors, finish)

    @contextlib.contextmanager
    def _noting_failure(self, group: backend.ProcessGroup) -> Iterator[None]:
        try:
            yield
        except Error as error:
            self._failure = self._failure or error
            group.abort()  # so that nothing writes to the tensors later
            with contextlib.suppress(Error):
                group.library_group.job.wait_until_left()

    def errored(self) -> Error | None:
        return self._failure

    def shutdown(self) -> None:
        """Waits for the other replicas, whose last sums may need this one."""
        group: Any = self._pg
        super().shutdown()
        if group is not None:
            group.shutdown()

    def getBackendName(self) -> str:
        return f"torchft-{backend.NAME}"
