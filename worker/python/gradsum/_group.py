"""A context of libgradsum, and its operations."""

import ctypes
import itertools
import math
import time
import uuid
from collections import OrderedDict
from collections.abc import Callable, Sequence

from gradsum._job import WAIT_SLICE, Job
from gradsum._library import OK, PENDING, Error, GroupOptions, Options, lib
from gradsum._tasks import TaskQueue


class Operation:
    """One that has started. Any thread may wait for it."""

    def __init__(self, group: "Group", handle: ctypes.c_void_p) -> None:
        self._group = group
        self._handle = handle
        self._release = lib.gradsum_release  # globals may be gone before this object is

    def __del__(self) -> None:
        if self._group.job.is_ours():
            self._release(self._handle)

    def is_pending(self, after_seconds: float = 0) -> bool:
        return bool(lib.gradsum_wait_for(self._handle, after_seconds) == PENDING)

    def wait(self, seconds: float = math.inf) -> bool:
        """Whether it finished in time. It raises Error if it failed."""
        job = self._group.job
        job.check_process()
        deadline = time.monotonic() + seconds
        while (status := lib.gradsum_wait_for(self._handle, min(seconds, WAIT_SLICE))) == PENDING:
            seconds = deadline - time.monotonic()
            if seconds <= 0:
                return False
            job.check_attached()
        self._group.forget(self)
        if status != OK:
            raise job.latest_error()
        return True

    def hold_stream(self, stream: int) -> bool:
        """Makes later work on a cudaStream_t wait for it. False if it failed; wait() says why."""
        return bool(lib.gradsum_stream_wait(self._handle, stream) == OK)


class Group:
    """Ranks of a job, with an order of operations of their own. The first has the job's context."""

    def __init__(
        self,
        job: Job,
        context: ctypes.c_void_p,
        ranks: Sequence[int] = (),
        name: str = "world",
        stall_timeout: float = 0,
    ) -> None:
        self.job = job
        self.ranks = list(ranks or range(job.size))  # in the job
        self.name = name
        self.stall_timeout = stall_timeout  # 0 is the job's
        self.before_close: list[Callable[[], None]] = []  # for the groups that end with this one
        self.id = uuid.uuid4().int  # unlike id(), it is never used again
        self.tasks = TaskQueue()
        self.is_open = True
        self._is_retired = False
        self.rank: int = lib.gradsum_rank(context)
        self.size: int = lib.gradsum_size(context)
        self.local_size: int = lib.gradsum_local_size(context)
        self._context = context
        self._buffers: OrderedDict[Operation, object] = OrderedDict()
        job.groups.add(self)

    def start(self, name: str, *arguments: object, options: Options, buffers: object) -> Operation:
        """Calls gradsum_NAME(). `buffers` is kept alive for as long as the library uses them."""
        self.job.check_process()
        handle = ctypes.c_void_p()
        with self.job.lock:
            if self._is_retired:
                raise Error(f"cannot start a {name}: its group is from before the job regrouped")
            if not self.is_open:
                raise Error(f"cannot start a {name}: this process has left the group")
            if self.job.is_awaited:
                raise Error(
                    f"cannot start a {name}: this rank joined a running job, whose other ranks are "
                    "in elastic.run. Move the call into that function, or its result into the state"
                )
            self._forget_some_finished()
            # Noted first, since Ctrl-C may come between the call and the next line.
            operation = Operation(self, handle)
            self._buffers[operation] = buffers
            self.job.call(name, self._context, *arguments, options, handle)
        return operation

    def _forget_some_finished(self) -> None:
        """For those that nobody waits for. Two are looked at for each that starts, and in turn, so
        that a receive which stays open for long does not keep the later ones' buffers."""
        for operation in list(itertools.islice(self._buffers, 2)):
            if operation.is_pending():
                self._buffers.move_to_end(operation)
            else:
                self.forget(operation)

    def set_stall_timeout(self, seconds: float) -> None:
        with self.job.lock:
            if self.is_open:
                self.job.call("set_stall_timeout", self._context, seconds)
                self.stall_timeout = seconds

    def forget(self, operation: Operation) -> None:
        with self.job.lock:
            self._buffers.pop(operation, None)

    def retire(self) -> None:
        """The job has regrouped, which has ended the operations and will free the context."""
        self.is_open, self._is_retired = False, True
        self.before_close.clear()

    def close(self) -> None:
        """Leaves the group once its operations have finished, and the job with its last group. It
        does not wait, since a peer may need this rank elsewhere before it can finish them."""
        while self.before_close:
            self.before_close.pop()()
        with self.job.lock:
            if not self.is_open:
                return
            self.is_open = False
            if not any(group.is_open for group in self.job.groups):
                self.job.leave()
            is_busy = self._pending() or not self.tasks.is_empty
        if is_busy:
            self.tasks.put(self._finalize)
        else:
            self._finalize()

    def _pending(self) -> list[Operation]:
        with self.job.lock:
            return [operation for operation in self._buffers if operation.is_pending()]

    def _finalize(self) -> None:
        for operation in self._pending():
            while operation.is_pending(WAIT_SLICE):
                if self.job.is_detached:
                    return
        with self.job.lock:
            if self._context is not self.job.context and not (
                self.job.is_leaving or self._is_retired
            ):
                lib.gradsum_finalize(self._context)  # a failure is the job's, which tells of it
            self._buffers.clear()
            self.job.groups.discard(self)


def create_group(job: Job, ranks: Sequence[int], name: str, stall_timeout: float = 0) -> Group:
    """Each of the job's `ranks` calls this, with the same name. A timeout of 0 is the job's."""
    options = GroupOptions(ctypes.sizeof(GroupOptions), name.encode(), stall_timeout)
    members, context = (ctypes.c_int * len(ranks))(*ranks), ctypes.c_void_p()
    with job.lock:
        job.call("group_create", job.context, members, len(ranks), options, context)
        return Group(job, context, ranks, name, stall_timeout)
