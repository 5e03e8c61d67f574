"""The torch.distributed backend "gradsum": its process groups, and how they are made."""

# PyTorch overloads the methods of a group, but calls each in one way.
# mypy: disable-error-code="override, assignment"

import itertools
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import PrefixStore, Store

from gradsum import _lifetime
from gradsum._group import Group
from gradsum._library import Op
from gradsum._registration import NAME as NAME
from gradsum.torch import (
    _backward,
    _batches,
    _eager,
    _operators,
    _other_backends,
    _rendezvous,
    _roll_call,
    _work,
)
from gradsum.torch._collectives import Collectives
from gradsum.torch._rendezvous import Rendezvous
from gradsum.torch.compression import EXACT, Wire

# A group's methods that call an operator, under their names in every version of PyTorch.
_OPERATIONS = """
    allreduce allreduce_coalesced reduce broadcast gather scatter send recv recv_anysource barrier
    allgather allgather_coalesced all_gather_single all_gather_single_coalesced _allgather_base
    allgather_into_tensor_coalesced reduce_scatter reduce_scatter_single _reduce_scatter_base
    reduce_scatter_single_coalesced reduce_scatter_tensor_coalesced alltoall alltoall_base
    all_to_all_single
"""


@dataclass(frozen=True)
class _Description:
    place: Rendezvous
    global_ranks: list[int]  # none for the default group
    backends: dict[str, str]  # by the type of device
    pg_options: object
    bound_device: torch.device | None


@_eager.methods
class ProcessGroup(dist.ProcessGroup):
    """It stands for its own backend too, which PyTorch asks a group for with _get_backend()."""

    supports_splitting = supports_coalescing = True
    supports_time_estimate = supports_shrinking = False

    def __init__(self, description: _Description, join: Callable[[], Group]) -> None:
        place = description.place
        super().__init__(place.rank, place.size)  # type: ignore[call-arg, arg-type]
        self._description = description
        self._name, self._purpose = place.name, "undefined"
        self._timeout = place.timeout
        self._splits = itertools.count(1)
        wire = _wire_from(description.pg_options)
        self._others = {
            device: _other_backends.create(
                name, device, place, description.global_ranks, description.pg_options
            )
            for device, name in description.backends.items()
            if name != NAME
        }
        devices = [device for device in description.backends if device not in self._others]
        self._collectives = Collectives(join(), place.name, wire, devices)
        # PyTorch's own methods, called on this group, would come back to those below.
        self._plain = dist.ProcessGroup(place.rank, place.size)  # type: ignore[call-arg, arg-type]
        placeholder = _placeholder(place)
        for group in self, self._plain:
            for device, name in description.backends.items():
                backend = self._others.get(device, placeholder)
                kind = dist.Backend.backend_type_map[name]
                group._register_backend(torch.device(device), kind, backend)
            _operators.serve(group, self._collectives)
        # Meshes split a bound group. PyTorch 2.8 cannot split one that is written in Python.
        if hasattr(dist.ProcessGroup, "split_group"):
            self.bound_device_id = description.bound_device

    @property
    def library_group(self) -> Group:
        return self._collectives.group

    def push_pull(self, named: dict[str, Tensor], op: Op, wire: Wire) -> dist.Work:
        return self._collectives.push_pull(named, op, wire)

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        place = self._description.place
        store = PrefixStore("monitored", place.store)
        seconds = self._timeout if seconds is None else seconds
        _roll_call.monitored_barrier(store, place.rank, place.size, seconds, wait_all_ranks)

    def _start_coalescing(self, device: torch.device | None = None) -> None:
        if device and device.type in self._others:
            self._plain._start_coalescing(device)
        else:
            self._collectives.open_batch()

    def _end_coalescing(self, device: torch.device | None = None) -> dist.Work:
        if device and device.type in self._others:
            return self._plain._end_coalescing(device)
        return self._collectives.close_batch()

    def abandon_batch(self) -> None:
        self._collectives.stop_batching()

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout.total_seconds()
        if seconds := _rendezvous.stall_timeout(self._timeout):
            self.library_group.set_stall_timeout(seconds)
        for other in self._others.values():
            other._set_default_timeout(timeout)

    _set_default_timeout = set_timeout

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        opts: object = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: Sequence[torch.device] | None = None,
    ) -> "ProcessGroup | None":
        """Every rank calls this. The name that PyTorch gives may differ between them."""
        ranks, parent = sorted(ranks), self._description
        if not ranks or len(set(ranks) & set(range(self.size()))) < len(ranks):
            raise ValueError(f"cannot split the ranks {ranks} from a group of {self.size()}")
        name = f"{parent.place.name}.{next(self._splits)}.{ranks[0]}"
        if self.rank() not in ranks:
            return None
        global_ranks = [(parent.global_ranks or range(self.size()))[rank] for rank in ranks]
        store = PrefixStore(name, parent.place.store)
        seconds = timeout.total_seconds() if timeout else self._timeout
        kept = [device.type for device in device_types] if device_types else parent.backends
        description = replace(
            parent,
            place=_place(store, ranks.index(self.rank()), len(ranks), seconds, name, global_ranks),
            global_ranks=global_ranks,
            backends={device: parent.backends[device] for device in kept},
            pg_options=opts or parent.pg_options,
        )
        group = ProcessGroup(description, lambda: _join(description))
        return group._named(group_name or name, group_desc or f"{self._purpose}:split")

    def merge_remote_group(
        self,
        store: Store,
        size: int,
        timeout: timedelta = dist.constants.default_pg_timeout,
        group_name: str | None = None,
        group_desc: str | None = None,
    ) -> "ProcessGroup":
        """Makes a job of ranks from several jobs, numbered in the order of their arrival."""
        rank = store.add("mergeGroupRank", 1) - 1
        place = Rendezvous(store, rank, size, timeout.total_seconds(), "merged", has_all=False)
        description = replace(self._description, place=place, global_ranks=list(range(size)))
        group = ProcessGroup(description, lambda: _rendezvous.join(place, with_strangers=True))
        name, purpose = f"{self._name}:merge", f"{self._purpose}:merge"
        return group._named(group_name or name, group_desc or purpose)

    def _named(self, name: str, purpose: str) -> "ProcessGroup":
        self._set_group_name(name)
        self._set_group_desc(purpose)
        return self

    def shutdown(self) -> None:
        """Only the default group, which PyTorch ends last, waits for the other ranks. Waiting in
        any other could keep this rank from telling a peer elsewhere that it is leaving."""
        if self._others:
            self._plain.shutdown()
        _lifetime.leave(self.library_group)
        if not self._description.global_ranks and self.library_group.job.is_leaving:
            self.library_group.job.wait_until_left()

    def abort(self) -> None:
        if self._others:
            self._plain.abort()
        self.library_group.job.leave("its process group was aborted")

    def get_group_store(self) -> Store:
        return self._description.place.store

    def _get_sequence_number_for_group(self) -> int:
        return self._collectives.count

    def _get_backend(self, device: torch.device) -> Any:
        return self._others.get(device.type, self)

    @property
    def options(self) -> object:
        return self._description.pg_options

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False

    def _has_hooks(self) -> bool:
        return False

    def _do_nothing(self, *_: object) -> None:
        """For what prepares NCCL's connections and counters. gradsum's need nothing."""

    eager_connect_single_device = perform_nocolor_split = _do_nothing
    _set_sequence_number_for_group = _do_nothing

    # C++ asks for the names by those of its own methods.

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def getGroupDesc(self) -> str:
        return self._purpose

    def _set_group_name(self, name: str) -> None:
        self._name = name
        self._plain._set_group_name(name)  # type: ignore[arg-type]

    def _set_group_desc(self, desc: str) -> None:
        self._purpose = desc
        self._plain._set_group_desc(desc)

    group_name = property(getGroupName)
    group_desc = property(getGroupDesc)


def _operation(name: str) -> Callable[..., Any]:
    def call(group: ProcessGroup, *arguments: Any, **keywords: Any) -> Any:
        return _operators.call(group._plain, name, *arguments, **keywords)

    return _eager.function(call)


for _name in _OPERATIONS.split():
    if hasattr(dist.ProcessGroup, _name):
        setattr(ProcessGroup, _name, _operation(_name))


def _placeholder(place: Rendezvous) -> Any:
    """A backend for C++ to ask what it supports. It raises an error if it is given a collective."""
    fake: Any = getattr(torch._C._distributed_c10d, "FakeProcessGroup", None)
    if not hasattr(getattr(fake, "Options", None), "error_on_collective"):
        return None  # PyTorch began to ask later than that
    options = fake.Options()
    options.error_on_collective = True
    return fake._create_internal(place.rank, place.size, options)


def _wire_from(pg_options: object) -> Wire:
    """Other backends' options are passed over, but not what was surely meant as a format."""
    if isinstance(pg_options, Wire):
        pg_options.check_needs_no_name("a process group")
        return pg_options
    if isinstance(pg_options, str) or hasattr(pg_options, "compress"):
        raise TypeError(f'pg_options must be like gradsum.torch.Wire("bf16"), not {pg_options!r}')
    return EXACT


def _place(
    store: Store, rank: int, size: int, seconds: float, name: str, global_ranks: list[int]
) -> Rendezvous:
    has_all = not global_ranks or global_ranks == list(range(dist.get_world_size()))
    return Rendezvous(store, rank, size, seconds, name, has_all)


def _join(description: _Description) -> Group:
    place, ranks = description.place, description.global_ranks
    # Every member is in the default group's job, with its rank, so none needs to be asked.
    if ranks and isinstance(default := dist.group.WORLD, ProcessGroup):
        return _rendezvous.join_within(default.library_group.job, ranks, place.name, place.timeout)
    return _rendezvous.join(place)


def _requested() -> tuple[dict[str, str], torch.device | None]:
    """The backend for each type of device, and the device that the group is bound to. PyTorch
    tells these only to a group of its own, which it drops in favour of ours."""
    for frame, _ in traceback.walk_stack(None):
        # Not by the function's identity: DeepSpeed puts a wrapper of the same name in its place.
        if frame.f_globals is vars(dist.distributed_c10d) and "backend_config" in frame.f_locals:
            backends = frame.f_locals["backend_config"].get_device_backend_map()
            return dict(backends), frame.f_locals.get("device_id")
    return {"cpu": NAME, "cuda": NAME}, None


def create(options: Any, pg_options: object) -> ProcessGroup:
    """PyTorch calls this for each new group."""
    _backward.listen_for_interrupts()
    _work.keep_reducers_works()
    _batches.end_on_exceptions()
    ranks, seconds = list(options.global_ranks_in_group), options.timeout.total_seconds()
    position = options.store, options.group_rank, options.group_size
    backends, device = _requested()
    place = _place(*position, seconds, options.group_id, ranks)
    description = _Description(place, ranks, backends, pg_options, device)
    return ProcessGroup(description, lambda: _join(description))


def create_apart(store: Store, rank: int, size: int, timeout: timedelta, name: str) -> ProcessGroup:
    """A group with a job of its own, whose ranks have only the store in common."""
    place = Rendezvous(store, rank, size, timeout.total_seconds(), name, has_all=False)
    description = _Description(place, [], {"cpu": NAME, "cuda": NAME}, None, None)
    return ProcessGroup(description, lambda: _rendezvous.join(place, with_strangers=True))
