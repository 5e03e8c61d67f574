"""How ranks meet at a place, also while some are in Horovod's join().

A rank in join() comes to every meeting, hears what the others send, and adds zeros to it. So it
needs no wrapper. It takes no steps, so the others compare gradients and weights among themselves.
"""

import weakref
from collections.abc import Iterable

from gradsum._group import Group
from gradsum._library import Op
from gradsum.torch import _json, _sparse, ops
from gradsum.torch._averaging import agreement, digest
from gradsum.torch._averaging.place import AGAIN, BACKWARD, DISCARD, JOIN, Place
from gradsum.torch._averaging.round import ABSENT, Flight, Route, send_flags
from gradsum.torch.compression import Wire
from gradsum.torch.horovod import operations

is_expected = False  # whether a wrapper has been made for all ranks, which join() must then serve

# The tags of the wrappers that have gone on without some ranks.
missed: weakref.WeakKeyDictionary[Group, set[str]] = weakref.WeakKeyDictionary()


def meet(group: Group, place: Place, contents: int = 0) -> tuple[list[Place], bool]:
    """Returns each rank's place, or none if all are at this one; and whether contents are equal."""
    differing = agreement.Comparison(group, [digest.of_value(place), contents]).differing()
    places = _json.allgather(group, place) if 0 in differing else []
    return [Place(*each) for each in places], not differing


def those_present(group: Group, places: list[Place]) -> list[int] | None:
    """The ranks outside join(), if they are all at one place."""
    present = [rank for rank, place in enumerate(places) if place.occasion != JOIN]
    if any(places[rank] != places[present[0]] for rank in present):
        return None
    missed.setdefault(group, set()).add(places[present[0]].tag)
    return present


def show_progress(group: Group) -> None:
    """A rank in join() also waits for Horovod's calls, and would give up if none came."""
    ops.synchronize(operations.barrier(group))


def tell(group: Group, flights: Iterable[Flight | None], *, is_first: bool) -> None:
    """The first of the ranks that are present describes a round's tensors for stand_in()."""

    def describe(flight: Flight) -> list[object]:
        (name, op, priority, wire), sent = flight.route, flight.handle.result
        if wire.residuals:
            cause = f"a rank in join() cannot take part in sums of {wire.name}"
            agreement.fail(group, f"{cause}; give all ranks as many steps, or use int8")
        sparse_dim = sent.sparse_dim() if sent.is_sparse else None
        return [name, op, priority, wire.name, operations.describe(sent), sparse_dim]

    parts = (part for flight in flights if flight for part in (flight, flight.rest) if part)
    _json.allgather(group, list(map(describe, parts)) if is_first else [])


def stand_in(group: Group, gpu: int) -> None:
    """Returns when all ranks are in join()."""
    while places := meet(group, Place(JOIN, "", []))[0]:
        present = those_present(group, places)
        if present and (place := places[present[0]]).occasion in (BACKWARD, DISCARD):
            count = sum(not label.endswith(AGAIN) for label in place.tensors)
            handles = [send_flags(group, place.tag, [ABSENT] * count)]
            described = _json.allgather(group, [])[present[0]]
            for name, op, priority, wire, tensor, sparse_dim in described:
                like = operations.filled(tensor, gpu, lambda _: 0)
                zeros = like.contiguous() if sparse_dim is None else _sparse.zeros(like, sparse_dim)
                handles.append(Route(name, Op(op), priority, Wire(wire)).send(group, zeros))
            for handle in handles:
                ops.synchronize(handle)
