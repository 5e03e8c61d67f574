"""Horovod's SyncBatchNorm, for CPUs as well as GPUs."""

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from gradsum.torch import ops


class SyncBatchNorm(_BatchNorm):
    """In training, it normalizes over all ranks' batches, which may differ in size."""

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"expected an input of at least 2 dimensions, not {input.dim()}")

    def forward(self, input: Tensor) -> Tensor:
        if not self.training or ops.size() == 1:
            return super().forward(input)
        self._check_input_dim(input)
        values = input.to(torch.promote_types(input.dtype, torch.float32))
        mean, variance, count = _statistics(values)
        if count < 2:
            raise ValueError(f"training needs more than one value for each channel, not {count}")
        self._track(mean, variance * count / (count - 1))
        per_channel = [-1] + [1] * (input.dim() - 2)
        scale = (variance + self.eps).rsqrt() * (1 if self.weight is None else self.weight)
        output = (values - mean.to(values).view(per_channel)) * scale.to(values).view(per_channel)
        if self.bias is not None:
            output = output + self.bias.view(per_channel)
        return output.to(input.dtype)

    @torch.no_grad()
    def _track(self, mean: Tensor, variance: Tensor) -> None:
        if not self.track_running_stats or self.num_batches_tracked is None:
            return
        self.num_batches_tracked += 1
        weight = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
        for running, latest in (self.running_mean, mean), (self.running_var, variance):
            if running is not None:
                running.lerp_(latest.to(running), weight)


def _statistics(values: Tensor) -> tuple[Tensor, Tensor, int]:
    """Each channel's mean and variance over all ranks, and its number of values. The sums are in
    float64, so that a large mean does not swamp the variance."""
    others = [0, *range(2, values.dim())]
    count = values.numel() // values.shape[1]
    if count:
        variance, mean = (each.double() for each in torch.var_mean(values, others, correction=0))
    else:
        variance = mean = values.sum(others).double()  # this rank must still be in backward()
    moments = torch.stack([torch.ones_like(mean), mean, variance + mean.square()])
    counts, sums, squares = ops.push_pull(count * moments, average=False)
    mean = sums / counts
    return mean, (squares / counts - mean.square()).clamp(min=0), int(counts[0])
