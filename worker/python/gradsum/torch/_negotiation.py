"""Negotiated operations on PyTorch's tensors, which follow their caller's stream and modes."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch

from gradsum import _negotiation
from gradsum._job import Job
from gradsum._negotiation import Offer as Offer
from gradsum._negotiation import Start
from gradsum._negotiation import Started as Started
from gradsum.torch import _callbacks


class Negotiated(_negotiation.Negotiated):
    """It is used like a Transfer."""

    def __init__(self, job: Job, kind: str, device: torch.device, start: Start) -> None:
        super().__init__(job, kind, start)
        self.device = device
        self.earlier: list[Any] = []  # those that must end before this one does
        self.needs_wait = True
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._is_inference = torch.is_inference_mode_enabled()
        self._finished: Any = None  # an event on the stream

    @contextlib.contextmanager
    def _as_its_caller(self) -> Iterator[None]:
        with contextlib.ExitStack() as modes:
            modes.enter_context(torch.inference_mode(self._is_inference))
            modes.enter_context(torch.no_grad())
            if self._stream:
                modes.enter_context(torch.cuda.device(self.device))
                modes.enter_context(torch.cuda.stream(self._stream))
            yield

    def _finish(self, started: Started) -> Any:
        result = started.finish()
        self._finished = self._stream and self._stream.record_event()
        return result

    def wait(self, seconds: float = math.inf) -> bool:
        """Whether it finished in time. If so, work on the current CUDA stream sees the result."""
        if not super().wait(seconds):
            return False
        for transfer in self.earlier:
            transfer.wait()
        if self._finished:
            torch.cuda.current_stream(self.device).wait_event(self._finished)
        return True

    order = wait


class Negotiator(_negotiation.Negotiator):
    def submit(
        self, name: str | None, offer: Offer, device: torch.device, start: Start
    ) -> Negotiated:
        """Returns at once. Operations without a name are matched by their order."""
        operation = Negotiated(self._group.job, offer.kind, device, start)
        self.offer(name, offer, operation, _callbacks.running_group())
        return operation


negotiator = Negotiator.of
