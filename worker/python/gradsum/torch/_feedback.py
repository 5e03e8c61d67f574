"""Error feedback: what a Wire keeps for each tensor, and the message that travels in its place.

A use works on copies, which replace what is kept once its sum has arrived. So one that fails or is
refused changes nothing, and tensors that state_dict() has handed out are never written.
"""

import ctypes
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradsum._group import Group
from gradsum._library import OK, WIRES, Error, Feedback, Options, last_error, lib
from gradsum.torch._buffer import Buffer


def _call(name: str, *arguments: object) -> None:
    if getattr(lib, f"gradsum_feedback_{name}")(*arguments) != OK:
        raise Error(last_error())


def counts_of(wire: str, count: int) -> tuple[int, int]:
    """The elements of a history and of a message. Both are 0 for a format without feedback."""
    history, message = ctypes.c_uint64(), ctypes.c_uint64()
    _call("counts", WIRES.index(wire), count, history, message)
    return history.value, message.value


def _zeros(count: int) -> Tensor:
    return torch.zeros(count, dtype=torch.float32, device="cpu")


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", torch.float32, copy=True).flatten()


class _Kept(NamedTuple):
    residual: Tensor
    rank: int  # whose residual it is, as ranks were numbered at its latest use
    is_own: bool  # whatever that number; otherwise it was loaded, perhaps from another rank's file
    history: Tensor | None
    group: Group | None  # of its latest use, unless it has been loaded since


class Residuals:
    """One format's, by the tensors' names."""

    def __init__(self, wire: str) -> None:
        self.wire = wire
        self._kept: dict[str, _Kept] = {}

    def recall(self, group: Group, name: str, count: int) -> tuple[Tensor, Tensor]:
        """Copies of the residual and the history.

        Histories must be equal on all ranks. So they start again in a new group, whose newcomers
        have none. An elastic job takes no loaded ones, since its newcomers may have loaded them
        long after the others.
        """
        residual, history = _zeros(count), _zeros(counts_of(self.wire, count)[0])
        kept = self._kept.get(name)
        if not kept or (kept.group not in (None, group) and len(kept.residual) != count):
            return residual, history
        if len(kept.residual) != count:
            raise ValueError(
                f'"{name}" has {count} elements, but its residual has {len(kept.residual)}'
            )
        if kept.is_own or kept.rank == group.rank:
            residual.copy_(kept.residual)
        is_shared = kept.group is group if kept.group else not group.job.min_size
        if is_shared and kept.history is not None:
            history.copy_(kept.history)
        return residual, history

    def keep(self, group: Group, name: str, residual: Tensor, history: Tensor) -> None:
        self._kept[name] = _Kept(residual, group.rank, True, history, group)

    def state_dict(self) -> dict[str, Any]:
        def describe(kept: _Kept) -> dict[str, Any]:
            may_differ = kept.group and kept.group.job.min_size  # a regrouping cuts a step short
            history = None if may_differ else kept.history
            return {"residual": kept.residual, "rank": kept.rank, "history": history}

        tensors = {name: describe(kept) for name, kept in list(self._kept.items())}
        return {"wire": self.wire, "tensors": tensors}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("wire") != self.wire:
            raise ValueError(f"this state is of {state.get('wire')!r}, and not of {self.wire!r}")
        self._kept = {name: self._read(name, **each) for name, each in state["tensors"].items()}

    def _read(self, name: str, residual: Tensor, rank: int, history: Tensor | None) -> _Kept:
        """A rank never gives up its own residual for another's."""
        residual, history = _on_host(residual), None if history is None else _on_host(history)
        if history is not None and len(history) != counts_of(self.wire, len(residual))[0]:
            raise ValueError(f'the history of "{name}" does not suit its residual')
        own = self._kept.get(name)
        if own and own.is_own and len(own.residual) == len(residual):
            return _Kept(
                residual if rank == own.rank else own.residual, own.rank, True, history, None
            )
        return _Kept(residual, rank, False, history, None)

    def __reduce__(self) -> tuple[Any, ...]:
        return Residuals, (self.wire,), self.state_dict()

    __setstate__ = load_state_dict


class Message(Buffer):
    """Stands for both the input and the output of a sum. It is in host memory."""

    def __init__(
        self, residuals: Residuals, group: Group, name: str, source: Buffer, output: Tensor
    ) -> None:
        count = source.count
        super().__init__(_zeros(counts_of(residuals.wire, count)[1]), reads=False)
        self.is_copy = True
        self._residuals, self._group, self._name, self._output = residuals, group, name, output.data
        self._state = residuals.recall(group, name, count)
        pointers = (each.data_ptr() for each in (*self._state, self.memory))
        self._feedback = Feedback(
            ctypes.sizeof(Feedback), WIRES.index(residuals.wire), count, *pointers
        )
        self.options = Options(ctypes.sizeof(Options))  # has the sum's format and use count
        values = source.memory.cpu()
        _call("encode", self._feedback, values.data_ptr(), self.options)

    def write_back(self) -> None:
        """A copy to a GPU has finished when this returns."""
        output = Buffer(self._output, reads=False, reduces=True)
        on_gpu = output.memory.device.type == "cuda"
        values = _zeros(output.count) if on_gpu else output.memory
        _call("decode", self._feedback, values.data_ptr())
        if on_gpu:
            with torch.inference_mode():
                output.memory.view(-1).view(torch.float32).copy_(values)
        if output.is_copy:
            output.write_back()
        if on_gpu:
            torch.cuda.current_stream(output.memory.device).synchronize()
        self._residuals.keep(self._group, self._name, *self._state)
