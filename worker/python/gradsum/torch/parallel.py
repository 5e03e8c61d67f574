"""BytePS's DistributedDataParallel."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._compile import _disable_dynamo
from typing_extensions import Self

from gradsum.torch import _asynchronous, ops
from gradsum.torch._averaging import steps
from gradsum.torch._averaging.gradients import ModelGradients
from gradsum.torch._averaging.parameters import NamedParameters, no_parameters
from gradsum.torch.broadcasts import broadcast_parameters, broadcast_tensors
from gradsum.torch.compression import Compression, Compressor
from gradsum.torch.optimizer import share_everything


def _move(value: Any, device: torch.device) -> Any:
    return value.to(device) if isinstance(value, torch.Tensor) else value


class DistributedDataParallel(torch.nn.Module):
    """Starts every rank from rank 0's weights, and averages gradients during backward()."""

    def __init__(
        self,
        module: torch.nn.Module,
        device_ids: Sequence[int | torch.device] | None = None,
        broadcast_buffers: bool = True,
        compression: Compressor = Compression.none,
    ) -> None:
        super().__init__()
        if device_ids and len(device_ids) > 1:
            raise ValueError(f"a process drives one GPU, but device_ids is {device_ids}")
        self.module = module
        self.device_ids = device_ids
        self.broadcast_buffers = broadcast_buffers
        self._compression = compression
        # A newcomer gets only what is in a state_dict(), which may lack some buffers.
        buffers = () if ops.current_group().job.is_awaited else module.named_buffers()
        broadcast_parameters([*module.named_parameters(), *buffers], root_rank=0)
        self._take_parameters(is_copy=False)

    def _take_parameters(self, *, is_copy: bool) -> None:
        modules = self._modules  # not this object, which is to go with its last reference

        def named_parameters() -> NamedParameters:
            return modules["module"].named_parameters() if modules["module"] is not None else ()

        source: Callable[[], NamedParameters] = named_parameters
        self._is_asynchronous = _asynchronous.is_on()
        if self._is_asynchronous:
            _asynchronous.enroll(source(), self._compression, is_copy=is_copy)
            source = no_parameters
        self._gradients = ModelGradients(source, self._compression, is_copy=is_copy)
        steps.watch()

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        del state["_gradients"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._take_parameters(is_copy=True)

    def __copy__(self) -> Self:
        return share_everything(self)

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        if torch.is_grad_enabled():
            self._prepare_for_backward()
        if self.device_ids and (weight := next(self.parameters(), None)) is not None:
            inputs = tuple(_move(value, weight.device) for value in inputs)
            keywords = {name: _move(value, weight.device) for name, value in keywords.items()}
        return self.module(*inputs, **keywords)

    @_disable_dynamo  # unlike torch.compiler.disable, it imports Dynamo only when called
    def _prepare_for_backward(self) -> None:
        self._gradients.refresh()
        if not self.module.training:
            return  # evaluation communicates nothing, so one rank may evaluate alone
        self._gradients.is_averaged = False
        if self._is_asynchronous:  # parameters may have been added or thawed
            _asynchronous.enroll(self.module.named_parameters(), self._compression)
        elif self.broadcast_buffers and self._gradients.enabled:
            buffers = dict(self.module.named_buffers())
            broadcast_tensors((buffers[name] for name in sorted(buffers)), root=0)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes within it only accumulate; the next one outside averages the sum."""
        earlier, self._gradients.enabled = self._gradients.enabled, False
        try:
            yield
        finally:
            self._gradients.enabled = earlier

    def synchronize(self) -> None:
        """Averages the gradients, unless the latest backward() has."""
        self._gradients.synchronize()
