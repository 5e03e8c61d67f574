"""BytePS's calls for joining a job and leaving it. A process is in one, whatever its frameworks."""

import contextlib
import os
from collections.abc import Callable

from gradsum import _lifetime, _regrouping
from gradsum._group import Group, create_group
from gradsum._job import Settings
from gradsum._library import Error, Regrouped, Way

before_leaving: list[Callable[[], None]] = []

_group: Group | None = None  # between init() and shutdown()
_suspended: Group | None = None  # in an elastic job, between suspend() and resume()


def _join_launched() -> Group:
    job = _lifetime.current_jobs().get(_lifetime.WORLD)
    return create_group(job, range(job.size), "byteps") if job else _lifetime.join({})


def init(join: Callable[[], Group] = _join_launched) -> None:
    global _group
    if _suspended:
        resume(num_workers=0, num_servers=0)
    elif not is_initialized() or current_group().job.is_leaving:
        _group = _regrouping.assemble(join())


def regroup() -> None:
    """For elastic.run(): takes the job's new ranks, after Regrouped was raised."""
    global _group
    _group = _regrouping.assemble(current_group(), is_in_run=True)


def is_initialized() -> bool:
    return _group is not None and _group.job.is_ours()


def current_group() -> Group:
    if not _group or not _group.job.is_ours():
        raise Error("this process is in no job; call init() first")
    return _group


def shutdown() -> None:
    """Leaves the job, once all ranks do. It also runs at exit."""
    global _group, _suspended
    group, _group, _suspended = _group or _suspended, None, None
    if group:
        for callback in before_leaving:
            callback()
        _lifetime.leave(group)
        if group.job.is_leaving:
            group.job.wait_until_left()


def suspend() -> None:
    """Leaves the job. Wrapped models and optimizers go on working after resume().

    An elastic job keeps this machine's place, until the process exits or calls shutdown().
    """
    global _group, _suspended
    if not is_initialized() or not current_group().job.min_size:
        shutdown()
        return
    _suspended, _group = current_group(), None
    _suspended.job.plan_departure(Way.LEAVE)
    with contextlib.suppress(Regrouped):
        _suspended.job.commit()  # so that no rank leaves while another is in its last step


def resume(num_workers: int, num_servers: int, global_rank: int = -1) -> None:
    """Joins a new job at the same address, of `num_workers` machines and `num_servers` servers.

    An elastic job goes on instead, once it has at least `num_workers` machines. It numbers the
    ranks itself, and uses the servers that are there.
    """
    global _group, _suspended
    if _suspended:
        job = _suspended.job
        if num_workers > (most := _regrouping.most_ranks(job) // job.local_size):
            raise ValueError(f"an elastic job has at most its DMLC_NUM_WORKER={most} machines")
        job.plan_departure(Way.FINALIZE)
        group, _suspended = _suspended, None
        _group = _regrouping.assemble(group, max(num_workers * job.local_size, job.min_size))
        return
    if _lifetime.WORLD in _lifetime.current_jobs():
        raise Error("resume() needs suspend() first, and no process group of gradsum's")
    earlier = _lifetime.latest_world()
    settings: Settings = {
        **(earlier.settings if earlier else {}),
        "DMLC_NUM_WORKER": num_workers,
        "DMLC_NUM_SERVER": num_servers,
    }
    if global_rank >= 0:
        settings = {**settings, "BYTEPS_GLOBAL_RANK": global_rank, "DMLC_WORKER_ID": ""}
    # The launcher's count no longer holds for a process that has a rank of its own.
    if global_rank >= 0 or os.environ.get("BYTEPS_LOCAL_RANK"):
        settings = {**settings, "GRADSUM_IGNORE_LAUNCHER": 1}
    _group = _regrouping.assemble(_lifetime.join(settings))


def size() -> int:
    return current_group().size


def max_size() -> int:
    """The size to which an elastic job can grow."""
    return _regrouping.most_ranks(current_group().job)


def rank() -> int:
    return current_group().rank


# Where ranks each count as a machine, only the launcher knows which of them share one. A process
# stays on its machine, so these two also answer between suspend() and resume().


def local_size() -> int:
    job = _lifetime.latest_world() or current_group().job
    return int(os.environ.get("LOCAL_WORLD_SIZE") or job.local_size)


def local_rank() -> int:
    job = _lifetime.latest_world() or current_group().job
    return int(os.environ.get("LOCAL_RANK") or job.local_rank)


def declare(name: str) -> None:
    """Has no effect: ranks match tensors by their names, whatever the order of first use."""
