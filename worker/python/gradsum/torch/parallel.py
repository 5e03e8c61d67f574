"""BytePS's DistributedDataParallel."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from gradsum.torch._gradients import Gradients
from gradsum.torch.broadcasts import broadcast_parameters, broadcast_tensors
from gradsum.torch.compression import Compression, Compressor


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
        broadcast_parameters([*module.named_parameters(), *module.named_buffers()], root_rank=0)
        _ = self._gradients  # hooks the parameters

    @functools.cached_property
    def _gradients(self) -> Gradients:
        """A copy gets its own once it trains, so that one rank alone may keep a copy."""
        return Gradients(self.module.named_parameters(), self._compression)

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        state.pop("_gradients", None)
        return state

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        # Evaluation communicates nothing, so one rank may evaluate alone.
        trains = self.module.training and torch.is_grad_enabled()
        if self.broadcast_buffers and trains and self._gradients.enabled:
            buffers = dict(self.module.named_buffers())
            broadcast_tensors((buffers[name] for name in sorted(buffers)), root=0)
        if trains:
            self._gradients.is_averaged = False
        if self.device_ids and (weight := next(self.parameters(), None)) is not None:
            inputs = tuple(_move(value, weight.device) for value in inputs)
            keywords = {name: _move(value, weight.device) for name, value in keywords.items()}
        return self.module(*inputs, **keywords)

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
