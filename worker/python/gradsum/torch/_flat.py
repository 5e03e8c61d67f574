"""Copies between parameters and one vector, in which their changes travel."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor


def views_of(parameters: Sequence[Tensor]) -> list[Tensor]:
    """Real tensors of at least one dimension, which share the memory of those that can learn."""
    plain = (p.detach() for p in parameters if p.is_floating_point() or p.is_complex())
    return [torch.atleast_1d(torch.view_as_real(p) if p.is_complex() else p) for p in plain]


def zeros_for(views: Sequence[Tensor], device: torch.device | str) -> Tensor:
    is_wide = any(view.dtype == torch.float64 for view in views)
    count = sum(view.numel() for view in views)
    return torch.zeros(count, dtype=torch.float64 if is_wide else torch.float32, device=device)


def pair(views: Sequence[Tensor], vector: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Each view, with its part of the vector in the same shape."""
    parts = vector.split([view.numel() for view in views])
    return ((view, part.view(view.shape)) for view, part in zip(views, parts, strict=True))


def read(views: Sequence[Tensor], device: torch.device | str) -> Tensor:
    vector = zeros_for(views, device)
    for view, part in pair(views, vector):
        part.copy_(view)
    return vector


def write(views: Sequence[Tensor], vector: Tensor) -> None:
    for view, part in pair(views, vector):
        view.copy_(part)
