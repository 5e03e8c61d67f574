"""Leaves this process's jobs when it ends: in good order, or with the exception that ends it.

Leaving in order waits for the other ranks. A failing process must not do that: they may be waiting
for it in Gloo or NCCL, and its launcher would not hear of the failure.
"""

import atexit
import builtins
import ctypes
import functools
import multiprocessing
import multiprocessing.util
import os
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType

from gradsum._job import Job, Settings
from gradsum._library import Error

_UNRESERVED_TOOLS = (4, 3)  # of sys.monitoring

_jobs: list[Job] = []


class _Exit:
    """Travels with a SystemExit, of which Python tells atexit nothing."""

    fatal_cause: str | None = None

    def __init__(self, cause: str | None) -> None:
        self._cause = cause

    def __del__(self, own_frame: Callable[[], FrameType] = sys._getframe) -> None:
        # With no Python code running, nothing has caught the exception: it ends the script.
        if own_frame().f_back is None:
            type(self).fatal_cause = self._cause


def _mark(exception: BaseException) -> None:
    if isinstance(exception, SystemExit) and threading.current_thread() is threading.main_thread():
        vars(exception)["_gradsum"] = _Exit(_describe(exception))


def _watched(leave_python: Callable[..., object]) -> Callable[..., None]:
    @functools.wraps(leave_python)
    def call(*arguments: object, **keywords: object) -> None:
        try:
            leave_python(*arguments, **keywords)
        except SystemExit as exception:
            _mark(exception)
            raise

    return call


def _watch_unwinding() -> None:
    """From Python 3.12 on, this also sees a `raise SystemExit`. It runs only when an exception
    leaves a function."""
    monitoring = getattr(sys, "monitoring", None)
    free = [tool for tool in _UNRESERVED_TOOLS if monitoring and not monitoring.get_tool(tool)]
    if not monitoring or not free:
        return
    monitoring.use_tool_id(free[0], "gradsum")
    unwind = monitoring.events.PY_UNWIND
    monitoring.register_callback(free[0], unwind, lambda _code, _offset, error: _mark(error))
    monitoring.set_events(free[0], unwind)
    atexit.register(monitoring.set_events, free[0], 0)  # before this module's globals go


def watch_exits() -> None:
    """Joining would be too late for this: `sys.exit(main())` looks the function up first."""
    if hasattr(sys, "ps1"):
        return
    _watch_unwinding()
    for module, name in (sys, "exit"), (builtins, "exit"), (builtins, "quit"):
        if hasattr(module, name):
            setattr(module, name, _watched(getattr(module, name)))


def join(settings: Settings) -> Job:
    job = Job(settings)
    if not any(each.is_ours() for each in _jobs):
        _arrange_exit()
    _jobs[:] = [each for each in _jobs if not each.is_over] + [job]
    return job


def leave(job: Job) -> None:
    """Begins to leave. From a `finally` clause, the exception on its way up ends the job."""
    job.leave(_describe(sys.exception()))


def _describe(exception: BaseException | None) -> str | None:
    if isinstance(exception, SystemExit):
        # torch.multiprocessing turns an exception into an exit status.
        failed = exception.code not in (None, 0)
        return (_describe(exception.__context__) or repr(exception)) if failed else None
    if exception is None or isinstance(exception, StopIteration | GeneratorExit):
        return None
    return traceback.format_exception_only(exception)[0].strip()


def _arrange_exit() -> None:
    if multiprocessing.parent_process():
        # Such a process may end without the atexit handlers that it has registered.
        multiprocessing.util.Finalize(None, _exit_child, [_bootstrap_frame()], exitpriority=-1)
    else:
        atexit.register(_exit_script, getattr(sys, "last_value", None))


def _bootstrap_frame() -> FrameType | None:
    """The frame in which multiprocessing runs a child's function and works out its exit status."""
    innermost = sys._current_frames().get(threading.main_thread().ident or 0)
    for frame, _ in traceback.walk_stack(innermost):
        if frame.f_code.co_qualname == "BaseProcess._bootstrap":
            return frame
    return None


def _leave_all(cause: str | None) -> bool:
    """All jobs are left at once: a peer may be waiting for this rank in any of them."""
    # It is too late to abort a job that is being left, and a failing process must not wait for it.
    jobs = [job for job in _jobs if not (cause and job.is_leaving)]
    for job in jobs:
        job.leave(cause)
    well = True
    for job in jobs:
        try:
            job.wait_until_left()
        except Error as error:
            print(f"gradsum: {error}", file=sys.stderr)
            well = False
    return well


def _exit_child(bootstrap: FrameType | None) -> None:
    # From Python 3.13 on, finalizers run when the exception is gone, and cannot raise SystemExit.
    status = bootstrap.f_locals.get("exitcode") if bootstrap else None
    if _leave_all(_describe(sys.exception() or SystemExit(status))):
        return
    if multiprocessing.get_start_method() == "spawn":
        _fail_after_python()
    else:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)  # as a forked child is about to


def _exit_script(earlier: BaseException | None) -> None:
    uncaught = getattr(sys, "last_value", None)
    is_fatal = uncaught is not earlier and not hasattr(sys, "ps1")
    if not _leave_all(_describe(uncaught) if is_fatal else _Exit.fatal_cause):
        _fail_after_python()


def _fail_after_python() -> None:
    """atexit cannot set the status, and os._exit() would lose unflushed files. This has the C
    library call _exit(1) once Python has finished."""
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)
