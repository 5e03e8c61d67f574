"""This process's jobs, which it leaves when it ends: in good order, or with its failure.

Leaving in order waits for the other ranks. A failing process must not do that: they may be waiting
for it in Gloo or NCCL, and its launcher would not hear of the failure. Only the exit status tells
the two apart, so the library leaves the jobs once Python has ended; see worker/lib/departure.h.
"""

import functools
import multiprocessing
import multiprocessing.util
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable

from gradsum._group import Group
from gradsum._job import Job, Settings
from gradsum._library import lib
from gradsum._tasks import threads

WORLD = "world"  # the key of the job that the environment describes, which has the servers

_SECONDS_FOR_CALLBACKS = 5

_jobs: dict[str, Job] = {}  # by a key that all of a job's ranks know


def join(settings: Settings, key: str = WORLD) -> Group:
    """Joins a job, and returns the group of all its ranks."""
    if earlier := _jobs.get(key):
        earlier.wait_until_left()  # its ports may be needed again
    job = Job(settings)
    if not any(each.is_ours() for each in _jobs.values()):
        # Unlike atexit's handlers, these also run in a forked child of multiprocessing.
        stale = getattr(sys, "last_value", None)
        multiprocessing.util.Finalize(None, _prepare_exit, [stale], exitpriority=0)
    for over in [each for each in _jobs if each != WORLD and _jobs[each].is_over]:
        del _jobs[over]
    _jobs[key] = job
    return Group(job, job.context)


def current_jobs() -> dict[str, Job]:
    return {key: job for key, job in _jobs.items() if job.is_ours() and not job.is_leaving}


def latest_world() -> Job | None:
    """It may have been left."""
    return _jobs.get(WORLD)


def leave(group: Group) -> None:
    """Begins to leave. From a `finally` clause, the exception on its way up counts as a crash.
    From an exit handler this does nothing, since the script may have failed."""
    main = threading.main_thread()
    is_exiting = threading.current_thread() is main and not main.is_alive()
    if is_exiting or not group.job.is_ours():
        return
    if cause := _describe(sys.exc_info()[1]):
        group.job.leave_after_crash(cause)
    group.close()


def _describe(exception: BaseException | None) -> str | None:
    if isinstance(exception, SystemExit):
        # torch.multiprocessing turns an exception into an exit status.
        failed = exception.code not in (None, 0)
        return (_describe(exception.__context__) or repr(exception)) if failed else None
    if exception is None or isinstance(exception, StopIteration | GeneratorExit):
        return None
    return traceback.format_exception_only(exception)[0].strip()


def _uncaught(stale: BaseException | None) -> BaseException | None:
    """The exception that ends the process, if Python shows it. It says more than a status."""
    latest = getattr(sys, "last_value", None)
    return sys.exc_info()[1] or (None if latest is stale or hasattr(sys, "ps1") else latest)


def _prepare_exit(stale: BaseException | None) -> None:
    lib.gradsum_depart_at_exit()
    if multiprocessing.parent_process():
        # A forked child's next and last step is os._exit(), which runs no handler.
        os._exit = functools.partial(_depart_and_exit, os._exit)  # type: ignore[assignment]

    jobs = [job for job in _jobs.values() if job.is_ours()]
    if cause := _describe(_uncaught(stale)):
        for job in jobs:
            job.leave_after_crash(cause)
    try:
        threads.wait_until_idle(_SECONDS_FOR_CALLBACKS)
    finally:
        for job in jobs:
            job.detach()
    # Python's end would crash a thread that is inside PyTorch.
    threads.wait_until_idle(_SECONDS_FOR_CALLBACKS)


def _depart_and_exit(exit_now: Callable[[int], None], status: int) -> None:
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # as at Python's end, for Ctrl-C to work
    exit_now(lib.gradsum_depart_from_all(status))
