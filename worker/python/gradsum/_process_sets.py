"""Horovod's process sets: some of the job's ranks, which communicate among themselves."""

import itertools
import operator
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from gradsum import _membership, _regrouping
from gradsum._group import Group, create_group

_added: dict[int, "ProcessSet"] = {}  # by their ids
_subgroups: weakref.WeakKeyDictionary[Group, dict[tuple[int, ...], Group]]
_subgroups = weakref.WeakKeyDictionary()


class ProcessSet:
    """It can be used once it has been given to init() or add_process_set()."""

    mpi_comm = None

    def __init__(self, ranks_or_comm: Iterable[int]) -> None:
        try:
            self.given_ranks = sorted(map(operator.index, ranks_or_comm))
        except TypeError:
            raise ValueError(
                f"a process set takes a list of ranks, not {ranks_or_comm!r}"
            ) from None
        self.process_set_id: int | None = None

    @property
    def ranks(self) -> list[int]:
        """An elastic job may lack some of those that were given."""
        if self.process_set_id is None or not _membership.is_initialized():
            return self.given_ranks
        return (
            _existing(self.given_ranks) if self.process_set_id else list(range(_membership.size()))
        )

    def size(self) -> int | None:
        return None if self.process_set_id is None else len(self.ranks)

    def rank(self) -> int | None:
        """This process's position in the set, or -1 if it is outside."""
        if self.process_set_id is None:
            return None
        return self.ranks.index(_membership.rank()) if self.included() else -1

    def included(self) -> bool:
        return _membership.rank() in self.ranks

    def __repr__(self) -> str:
        return f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks})"


global_process_set = ProcessSet([])
global_process_set.process_set_id = 0


def init_with(
    join: Callable[[], None], comm: Any, process_sets: Sequence[ProcessSet] | str | None
) -> None:
    """Horovod's init(), for a framework that enters the job by `join`."""
    if isinstance(process_sets, str) and process_sets.lower() != "dynamic":
        raise ValueError(f'process_sets must be a list or "dynamic", not {process_sets!r}')
    join()
    if hasattr(comm, "Get_size"):
        is_everyone = (comm.Get_rank(), comm.Get_size()) == (_membership.rank(), _membership.size())
    else:
        is_everyone = isinstance(comm, bool) or not comm or list(comm) == global_process_set.ranks
    if not is_everyone:
        raise ValueError(
            f"init() joins all {_membership.size()} ranks, in the launcher's order; in place of "
            f"comm={comm!r}, pass process_sets=[ProcessSet(ranks)]"
        )
    for each in () if isinstance(process_sets, str) else process_sets or ():
        if each.process_set_id is None:
            add_process_set(each)


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """The set lasts until it is removed, or until shutdown()."""
    added = process_set if isinstance(process_set, ProcessSet) else ProcessSet(process_set)
    ranks, world = added.given_ranks, _membership.current_group()
    most = _membership.max_size()
    if len(set(ranks) & set(range(most))) != len(ranks):
        raise ValueError(f"a process set needs different ranks below {most}, not {ranks}")
    if ranks in (list(range(most)), *(each.given_ranks for each in _added.values())):
        raise ValueError(f"there is a process set of the ranks {ranks} already")
    added.process_set_id = next(number for number in itertools.count(1) if number not in _added)
    _added[added.process_set_id] = added
    if _forget_all not in world.before_close:
        world.before_close.append(_forget_all)
    return added


def remove_process_set(process_set: ProcessSet) -> bool:
    """Returns False for the global set, and for one that has not been added."""
    if not process_set.process_set_id or not _added.pop(process_set.process_set_id, None):
        return False
    ranks, process_set.process_set_id = tuple(process_set.ranks), None
    if group := _subgroups.get(_membership.current_group(), {}).pop(ranks, None):
        group.close()
    return True


def _forget_all() -> None:
    while _added:
        _added.popitem()[1].process_set_id = None


_regrouping.listeners.append(lambda world: world.before_close.append(_forget_all))


def added_sets() -> list[ProcessSet]:
    return list(_added.values())


def _existing(ranks: Sequence[int]) -> list[int]:
    size = _membership.size()
    return [rank for rank in ranks if rank < size]


def check_added(process_set: ProcessSet) -> None:
    if process_set.process_set_id is None:
        raise ValueError(f"give {process_set} to init() or add_process_set() before using it")


def group_of(process_set: ProcessSet) -> Group:
    check_added(process_set)
    if process_set.process_set_id == 0:
        return _membership.current_group()
    if not process_set.included():
        raise ValueError(f"rank {_membership.rank()} is not in {process_set}")
    return subgroup(process_set.ranks)


def position_of(root_rank: int, process_set: ProcessSet) -> int:
    """A root is given by its rank in the job."""
    if root_rank not in process_set.ranks:
        raise ValueError(f"the root, rank {root_rank}, is not in {process_set}")
    return process_set.ranks.index(root_rank)


def subgroup(ranks: Sequence[int] | None) -> Group:
    """None stands for all ranks. A rank that is not among them gets a group of its own."""
    world = _membership.current_group()
    if ranks is None:
        return world
    ranks = _existing(ranks) if world.rank in ranks else [world.rank]
    with world.job.lock:
        known = _subgroups.setdefault(world, {})
        if tuple(ranks) not in known:
            members = [world.ranks[rank] for rank in ranks]
            group = create_group(world.job, members, "a process set", world.stall_timeout)
            known[tuple(ranks)] = group
            world.before_close.append(group.close)
        return known[tuple(ranks)]
