"""The agreement on a step, at which newcomers join, and machines that have had SIGTERM leave."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator

import torch

from gradsum._job import Job
from gradsum._library import Op, Way
from gradsum.torch import _transfer, ops
from gradsum.torch._averaging import gradients

# Unless others are known to go on, a launcher must not take the training for finished.
_CUT_SHORT = 128 + signal.SIGTERM

_is_told_to_leave = False
_is_waiting_for_ranks = False


@contextlib.contextmanager
def leaving_on_sigterm(job: Job) -> Iterator[None]:
    """A script's own handler stays in charge."""

    def handle(*_: object) -> None:
        global _is_told_to_leave
        _is_told_to_leave = True
        if not job.is_ours():  # a forked child inherits the handler, and makes no commits
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            os.kill(os.getpid(), signal.SIGTERM)
        elif _is_waiting_for_ranks:
            raise SystemExit(_CUT_SHORT)

    is_main = threading.current_thread() is threading.main_thread()
    if not (job.min_size and is_main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL):
        yield
        return
    signal.signal(signal.SIGTERM, handle)
    try:
        yield
    except Exception as error:
        if not _is_told_to_leave:
            raise
        # Launchers signal a DataLoader's processes too, which it reports from this handler.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        job.leave_after_crash(repr(error))
        print(f"gradsum: leaving on SIGTERM without a commit, after {error!r}", file=sys.stderr)
        raise SystemExit(_CUT_SHORT) from None
    finally:
        if signal.getsignal(signal.SIGTERM) is handle:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def commit(keep: Callable[[], None], *, is_needed: bool = True) -> None:
    """Calls `keep` on every rank that stays in the job, or on none. Unless it `is_needed`, that is
    only if the ranks change here. Whenever they have changed, it raises Regrouped."""
    group = ops.current_group()
    job = group.job
    for wrapper in list(gradients.alive):
        wrapper.finish_updates()
    if not job.min_size:
        if is_needed:
            keep()
        return

    leavers = torch.zeros(job.size // job.local_size, dtype=torch.uint8, device="cpu")
    leavers[machine := job.rank // job.local_size] = _is_told_to_leave
    _transfer.allreduce(group, leavers, leavers, Op.MAX).wait()
    if leavers.any() and job.size < job.min_size:
        keep()  # nothing was trained since the last commit, and this one would wait for newcomers
    else:
        _agree(job)
        if is_needed or leavers.any() or job.has_regrouped:
            keep()
    if leavers[machine]:
        job.plan_departure(Way.LEAVE)
        job.leave()
        job.wait_until_left()
        raise SystemExit(_CUT_SHORT if leavers.all() else 0)
    if leavers.any():
        _transfer.barrier(group).wait()  # which their leaving ends
    job.check()


def _agree(job: Job) -> None:
    global _is_waiting_for_ranks
    _is_waiting_for_ranks = job.size < job.min_size
    try:
        if _is_waiting_for_ranks and _is_told_to_leave:  # too late for the others to hear of it
            job.leave_after_crash("it had SIGTERM")
            raise SystemExit(_CUT_SHORT)
        job.commit()
    finally:
        _is_waiting_for_ranks = False
