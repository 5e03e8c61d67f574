"""Broadcasts that a newcomer makes on its way to elastic.run(), where the others wait for it.

They made theirs long ago. So the newcomer only notes what it is owed, which the state must bring.
"""

from collections.abc import Iterable, Mapping

from torch import Tensor
from torch.optim import Optimizer

from gradsum._library import Error
from gradsum.torch import ops

_owed: dict[tuple[str, int], str] = {}  # what to call each


def _key(tensor: Tensor, kind: str = "tensor") -> tuple[str, int]:
    """A state_dict() gives new tensors for the same memory."""
    return kind, (tensor._values() if tensor.is_sparse else tensor).data_ptr()


def _puts_off(wanted: Iterable[tuple[tuple[str, int], str]]) -> bool:
    if ops.current_group().job.is_awaited:
        _owed.update(wanted)
        return True
    for key, _ in wanted if _owed else ():
        _owed.pop(key, None)
    return False


def puts_off_tensors(tensors: Mapping[str, Tensor]) -> bool:
    """If not, the caller broadcasts them now."""
    return _puts_off((_key(tensor), f'"{name}"') for name, tensor in tensors.items())


def puts_off_optimizer(optimizer: Optimizer) -> bool:
    """Its parameters identify it, also once it is wrapped."""
    parameters = (p for group in optimizer.param_groups for p in group["params"])
    return _puts_off((_key(p, "optimizer"), "an optimizer's state") for p in parameters)


def check_received() -> None:
    for name in _owed.values():
        raise Error(
            f"this rank joined a running job, so it has missed the broadcast of {name} before "
            "elastic.run. Put that model or optimizer into the TorchState"
        )
