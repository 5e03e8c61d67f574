"""How the ranks of an elastic job meet, after joining it and after each regrouping.

A newcomer does not know how many more the others are waiting for. So all ranks begin with the same
collective, which tells them, and they take in newcomers together until there are enough.
"""

import time
from collections.abc import Callable

from gradsum import _host
from gradsum._group import Group
from gradsum._job import WAIT_SLICE, Job
from gradsum._library import Error, Regrouped

_DEFAULT_JOIN_TIMEOUT = 600

listeners: list[Callable[[Group], None]] = []  # each is given the group of all the new ranks


def most_ranks(job: Job) -> int:
    machines = int(job.setting("DMLC_NUM_WORKER") or 0) if job.min_size else 0
    return max(job.size, machines * job.local_size)


def assemble(group: Group, least: int = 0, *, is_in_run: bool = False) -> Group:
    """Returns the group of the job's latest ranks, once it has as many as any rank asks for."""
    job = group.job
    if not job.min_size:
        return group
    patience = float(job.setting("GRADSUM_JOIN_TIMEOUT") or _DEFAULT_JOIN_TIMEOUT)
    deadline = time.monotonic() + patience
    while True:
        try:
            own = [least, time.monotonic() > deadline, is_in_run]
            operation, wishes = _host.start_maximum(group, own)
            operation.wait()
            least, is_late, any_is_in_run = wishes
            if group.size >= least:
                job.is_awaited = bool(any_is_in_run) and not is_in_run
                return group
            if is_late:
                raise Error(
                    f"the job has {group.size} of the {least} ranks that resume() asks for, after "
                    f"{patience:g} s (GRADSUM_JOIN_TIMEOUT)"
                )
            job.commit()
            job.check()
            time.sleep(WAIT_SLICE)
        except Regrouped:
            job.regroup()
            group = Group(job, job.context)
            for listener in listeners:
                listener(group)
