"""Finds a job for a group of torch.distributed. Its ranks describe themselves in PyTorch's store,
and the first picks a job that all are in, or else plans a new one's machines and scheduler."""

import contextlib
import os
import secrets
import socket
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore
from torch.distributed.rendezvous import rendezvous as open_store

from gradsum import _lifetime
from gradsum._group import Group, create_group
from gradsum._job import Job
from gradsum._library import Error, lib
from gradsum._lifetime import WORLD
from gradsum.torch._roll_call import RollCall

_MAX_LOCAL_SIZE = 64
_MAX_SECONDS = 30 * 24 * 3600
_DEFAULT_TIMEOUT = 30
_SECONDS_TO_READ_ERROR = 30
_BYTEPS_GROUP = "byteps"
_BYTEPS_VARIABLES = ("DMLC_ROLE", "DMLC_WORKER_ID", "BYTEPS_LOCAL_RANK")
_ENV_METHOD = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


class _Member(TypedDict):
    """What a rank says of itself."""

    token: str
    network: str
    machine: str
    address: str | None
    jobs: dict[str, int]  # its rank in each that it is in


@dataclass(frozen=True)
class Rendezvous:
    store: Store
    rank: int
    size: int
    timeout: float
    name: str
    has_all: bool  # the group has all of PyTorch's ranks, in their order


def join_launched() -> Group:
    """For BytePS's calls: all ranks of the job that PyTorch's groups are in, or else of the one
    that the launcher describes."""
    timeout = dist.constants.default_pg_timeout.total_seconds()
    if job := _lifetime.current_jobs().get(WORLD):
        return join_within(job, range(job.size), _BYTEPS_GROUP, timeout)
    is_byteps = any(map(_setting, _BYTEPS_VARIABLES))
    rank = lib.gradsum_rank_in_pytorch_store()
    if dist.is_initialized() and not is_byteps:
        return join_all(timeout)
    if not is_byteps and rank >= 0 and all(map(_setting, _ENV_METHOD)):
        os.environ.update({name: _setting(name) for name in _ENV_METHOD})
        store, own, count = next(open_store("env://", rank))
        return _join_through(store, own, count, timeout)
    return _check_not_alone(_lifetime.join({}))


def join_all(timeout: float) -> Group:
    """Every rank of the default group calls this."""
    store = dist.distributed_c10d._get_default_store()
    return _join_through(store, dist.get_rank(), dist.get_world_size(), timeout)


def _join_through(store: Store, rank: int, size: int, timeout: float) -> Group:
    store = PrefixStore("gradsum", store)
    return join(Rendezvous(store, rank, size, timeout, _BYTEPS_GROUP, has_all=True))


def servers_await(size: int) -> bool:
    """Whether the environment has spare servers for a job of so many ranks. With BytePS's variables
    alone, PyTorch's ranks may be other processes than the job's."""
    if not _has_servers() or not _setting("DMLC_PS_ROOT_URI"):
        return False
    if launched := _setting("WORLD_SIZE"):
        return launched == str(size)
    return size > 1 and not any(map(_setting, _BYTEPS_VARIABLES))


def _has_servers() -> bool:
    return _setting("DMLC_NUM_SERVER") not in ("", "0")


def _check_not_alone(group: Group) -> Group:
    if group.size > 1 or not dist.is_initialized() or dist.get_world_size() == 1:
        return group
    _lifetime.leave(group)
    raise Error(
        f"torch.distributed has {dist.get_world_size()} processes, but "
        f"{next(filter(_setting, _BYTEPS_VARIABLES))} would make separate jobs of them; unset it"
    )


def _setting(name: str) -> str:
    return os.environ.get(name, "").strip()


def join(rendezvous: Rendezvous, *, with_strangers: bool = False) -> Group:
    """Strangers have another default group, so their jobs' keys mean something else."""
    jobs = {} if with_strangers else _usable_jobs(rendezvous)
    member = _describe_self(rendezvous.store, jobs)
    with contextlib.ExitStack() as held_port:
        if rendezvous.rank == 0:
            plan = _lead(rendezvous, member, held_port)
        else:
            plan = _follow(rendezvous, member)
        if "error" in plan:
            raise Error(plan["error"])
        if "ranks" in plan:
            job = jobs[plan["job"]]
            return join_within(job, plan["ranks"], rendezvous.name, rendezvous.timeout)
        return _join_new(plan["job"], plan["settings"], rendezvous)


def join_within(job: Job, ranks: Sequence[int], name: str, timeout: float) -> Group:
    return create_group(job, ranks, name, stall_timeout(timeout))


def stall_timeout(timeout: float) -> float:
    """For a group with that timeout of PyTorch's. It is 0 if the environment has one."""
    return _deadlines(timeout).get("GRADSUM_STALL_TIMEOUT", 0)


def _join_new(key: str, settings: dict[str, Any], rendezvous: Rendezvous) -> Group:
    machine, local_rank = divmod(rendezvous.rank, settings["BYTEPS_LOCAL_SIZE"])
    settings |= {"DMLC_WORKER_ID": machine, "BYTEPS_LOCAL_RANK": local_rank}
    settings |= {"DMLC_ROLE": "", "BYTEPS_GLOBAL_RANK": ""}
    if key != WORLD:
        traces = _setting("BYTEPS_TRACE_DIR") or "trace"
        settings["BYTEPS_TRACE_DIR"] = f"{traces}/group-{rendezvous.name}"
    if key != WORLD and rendezvous.rank == 0 and _has_servers() and not _lifetime.latest_world():
        warnings.warn(
            "this group cannot use the spare servers, which wait for all ranks; import "
            "gradsum.torch and set the DMLC_ variables before init_process_group()",
            stacklevel=1,
        )
    return _lifetime.join(settings | _deadlines(rendezvous.timeout), key)


def _usable_jobs(rendezvous: Rendezvous) -> dict[str, Job]:
    """BytePS's variables may have made a job of other processes than PyTorch's."""
    jobs = _lifetime.current_jobs()
    rank, size = rendezvous.rank, rendezvous.size
    if not rendezvous.has_all:
        rank, size = dist.get_rank(), dist.get_world_size()
    world = jobs.pop(WORLD, None)
    if world and (world.rank, world.size) == (rank, size):
        return {WORLD: world} | jobs
    if world and rendezvous.has_all:
        raise Error(
            f"this process is rank {rank} of {size} to PyTorch, but gradsum's init() made it "
            f"rank {world.rank} of {world.size}"
        )
    return jobs


def _deadlines(timeout: float) -> dict[str, float]:
    """PyTorch leaves its timeout to the backend. The environment's own deadlines come first."""
    timeout = min(max(timeout, 0.01), _MAX_SECONDS)
    deadlines = {"GRADSUM_JOIN_TIMEOUT": timeout, "GRADSUM_STALL_TIMEOUT": timeout}
    if not any(name.startswith("PS_HEARTBEAT_") for name in os.environ):
        deadlines["GRADSUM_TIMEOUT"] = min(timeout, _DEFAULT_TIMEOUT)
    return {name: value for name, value in deadlines.items() if not _setting(name)}


def _lead(rendezvous: Rendezvous, own: _Member, held_port: contextlib.ExitStack) -> dict[str, Any]:
    roll_call = RollCall(rendezvous.store, rendezvous.rank, rendezvous.size)
    if missing := roll_call.call(rendezvous.timeout):
        listed = ", ".join(map(str, missing))
        raise Error(
            f"gave up after {rendezvous.timeout:g} s waiting for rank {listed} of the group"
        )
    try:
        plan = _plan([own, *roll_call.answers()], rendezvous.has_all, held_port)
    except Error as error:
        plan = {"error": str(error)}
    roll_call.reply(plan)
    if "error" in plan:  # the store may end with this process, before the others have read why
        roll_call.wait_until_read(min(rendezvous.timeout, _SECONDS_TO_READ_ERROR))
    return plan


def _follow(rendezvous: Rendezvous, member: _Member) -> dict[str, Any]:
    roll_call = RollCall(rendezvous.store, rendezvous.rank, rendezvous.size)
    if (plan := roll_call.answer(member, rendezvous.timeout)) is None:
        raise Error(f"gave up after {rendezvous.timeout:g} s waiting for the group's other ranks")
    return dict(plan)


def _describe_self(store: Store, jobs: dict[str, Job]) -> _Member:
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    store_host = store.host if isinstance(store, TCPStore) else socket.gethostname()
    return {
        "token": secrets.token_hex(16),
        "network": f"{boot}/{os.stat('/proc/self/ns/net').st_ino}",
        "machine": _setting("DMLC_WORKER_ID") or _setting("GROUP_RANK"),
        "address": _setting("DMLC_NODE_HOST").strip("[]") or _address_towards(store_host),
        "jobs": {key: job.rank for key, job in jobs.items()},
    }


def _plan(members: list[_Member], has_all: bool, held_port: contextlib.ExitStack) -> dict[str, Any]:
    """Members may be in different jobs, since each destroys a group when it likes."""
    for key in members[0]["jobs"]:
        if all(key in member["jobs"] for member in members):
            return {"job": key, "ranks": [member["jobs"][key] for member in members]}
    is_world = has_all and not any(WORLD in member["jobs"] for member in members)
    key = WORLD if is_world else secrets.token_hex(16)
    return {"job": key, "settings": _new_job(members, is_world, held_port)}


def _new_job(
    members: list[_Member], is_world: bool, held_port: contextlib.ExitStack
) -> dict[str, Any]:
    """The world's job has machines, and the environment's scheduler and servers. In any other,
    each rank counts as a machine, and they sum among themselves."""
    local_size = _local_size(members) if is_world else 1
    machine_key = (is_world and _setting("GRADSUM_MACHINE_KEY")) or members[0]["token"]
    plan: dict[str, Any] = {
        "DMLC_NUM_WORKER": len(members) // local_size,
        "BYTEPS_LOCAL_SIZE": local_size,
        "GRADSUM_MACHINE_KEY": machine_key,
    }
    if is_world and (_setting("DMLC_PS_ROOT_URI") or _setting("DMLC_PS_ROOT_PORT")):
        return plan | _stated_scheduler()

    if not is_world:
        plan |= {"DMLC_NUM_SERVER": 0, "BYTEPS_FORCE_DISTRIBUTED": 0, "DMLC_PORT": 0}
        plan |= {"GRADSUM_MIN_WORKERS": ""}
    elif _has_servers():
        raise Error(
            "DMLC_NUM_SERVER is set, but DMLC_PS_ROOT_URI and DMLC_PS_ROOT_PORT are not; they tell "
            "the servers where rank 0 is to be found"
        )
    host = _reachable_address(members)
    try:
        free_port = held_port.enter_context(_bind(host)).getsockname()[1]
    except OSError as error:
        raise Error(f"the group's first rank cannot listen at {host}: {error}") from None
    where = {"DMLC_PS_ROOT_URI": host, "DMLC_PS_ROOT_PORT": free_port, "DMLC_USE_KUBERNETES": 0}
    where |= {"GRADSUM_HOST_SCHEDULER": 1, "GRADSUM_IGNORE_LAUNCHER": 1}
    return plan | where | _admission(is_world)


def _stated_scheduler() -> dict[str, str]:
    """Under a launcher, gradsum-worker states the address and names the job. Unless it has servers,
    every node is then in the store."""
    hosting = _setting("GRADSUM_HOST_SCHEDULER") or "auto"
    has_daemons = hosting != "1" or _has_servers()
    secret = _new_secret() if _setting("GRADSUM_JOB_NAME") and not has_daemons else {}
    return {"GRADSUM_HOST_SCHEDULER": hosting} | secret


def _admission(is_world: bool) -> dict[str, str]:
    """For a job whose every node is in the store. `gradsum status` finds it by its name, or else
    through the gradsum-worker of its one machine, which then has made the secret."""
    if is_world and _setting("GRADSUM_MACHINE_SECRET"):
        return {}
    return {"GRADSUM_JOB_NAME": "world" if is_world else ""} | _new_secret()


def _new_secret() -> dict[str, str]:
    if os.environ.get("GRADSUM_SECRET") or _setting("GRADSUM_SECRET_FILE"):
        return {}
    return {"GRADSUM_SECRET": secrets.token_hex(32)}


def _local_size(members: list[_Member]) -> int:
    """Ranks that do not form equal machines in rank order each count as a machine."""

    def forms_blocks(places: list[Any], length: int) -> bool:
        fits = length <= _MAX_LOCAL_SIZE and len(places) % length == 0
        return fits and all(place == places[i - i % length] for i, place in enumerate(places))

    stated = _setting("DMLC_NUM_WORKER")
    if not stated:
        places = [(member["network"], member["machine"]) for member in members]
        length = places.count(places[0])
        return length if forms_blocks(places, length) else 1
    machines = int(stated) if stated.isdecimal() else 0
    if machines and len(members) % machines == 0:
        length = len(members) // machines
        if forms_blocks([member["network"] for member in members], length):
            return length
    raise Error(
        f"DMLC_NUM_WORKER is {stated}, but the {len(members)} ranks do not form that many equal "
        f"machines in rank order; with DMLC_NUM_WORKER={len(members)}, each counts as a machine"
    )


def _reachable_address(members: list[_Member]) -> str:
    """An address of this rank's for the others: loopback, if that reaches them all."""
    own = members[0]
    remote = [member for member in members if member["network"] != own["network"]]
    if not remote:
        return "127.0.0.1"
    routes = (_address_towards(member["address"]) for member in remote if member["address"])
    if address := own["address"] or next(filter(None, routes), None):
        return address
    raise Error("the group's first rank knows no address of its own; set DMLC_NODE_HOST on it")


def _resolve(host: str, port: int) -> tuple[socket.AddressFamily, Any]:
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    return family, address


def _address_towards(host: str) -> str | None:
    """This host's address on the route to `host`, unless that is loopback. Nothing is sent."""
    try:
        family, target = _resolve(host, 1)
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(target)
            address: str = probe.getsockname()[0]
    except OSError:
        return None
    return None if address.startswith("127.") or address == "::1" else address


@contextlib.contextmanager
def _bind(host: str) -> Iterator[socket.socket]:
    """Holds a port that the kernel then gives to nobody else, but that a listener can take."""
    family, address = _resolve(host, 0)
    with socket.socket(family) as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(address)
        yield holder
