"""Deals out an epoch's samples among ranks that come and go.

All ranks know the epoch's order, and each step takes the next samples of it. So one number, which
is the same on every rank, says what is done, also of a lost rank's share.
"""

import gc
import sys
import warnings
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import torch
from torch.utils.data import BatchSampler, DistributedSampler, Sampler

from gradsum.torch import ops


class ElasticSampler(Sampler[int]):
    """Give it to a DataLoader and to the TorchState. Call record_batch() for every batch before it
    is committed, and set_epoch() between epochs."""

    def __init__(self, dataset: Sized, shuffle: bool = True, seed: int = 0) -> None:
        self.dataset, self.shuffle, self.seed = dataset, shuffle, seed
        self.epoch = 0
        self.processed_num = 0  # by all ranks together
        self._start = 0  # where in the epoch's order an iteration begins
        self._batch_size = 1  # of the latest iteration
        self._is_resumed = False

    @property
    def num_replicas(self) -> int:
        return ops.size()

    @property
    def rank(self) -> int:
        return ops.rank()

    def set_epoch(self, epoch: int) -> None:
        """An epoch that has just been restored goes on, if it is named again."""
        if epoch != self.epoch or not self._is_resumed:
            self.epoch, self.processed_num = epoch, 0
        self.reset()

    def record_batch(self, batch_idx: int, batch_size: int) -> None:
        """Notes that every rank has processed its next batch."""
        for _ in range(0, batch_size, self._batch_size):
            self.processed_num = self._end_of_step(self.processed_num)

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self.epoch, "processed_num": self.processed_num}

    def load_state_dict(self, state_dict: dict[str, int]) -> None:
        self.epoch, self.processed_num = state_dict["epoch"], state_dict["processed_num"]
        self._is_resumed = True
        self.reset()

    def reset(self) -> None:
        """Later iterations leave out what has been recorded."""
        self._start = min(self.processed_num, len(self.dataset))

    def __len__(self) -> int:
        """The largest share, from which a DataLoader works out every rank's number of batches."""
        return -((self._start - len(self.dataset)) // self.num_replicas)

    def __iter__(self) -> Iterator[int]:
        caller = sys._getframe(1)
        batcher: Any = caller.f_locals.get("self")
        allows_short = caller.f_code is BatchSampler.__iter__.__code__ and not batcher.drop_last
        self._batch_size = batcher.batch_size if allows_short else 1
        self.processed_num, self._is_resumed = self._start, False
        return _Indices(self._batches(), self._batch_size)

    def _end_of_step(self, start: int) -> int:
        """Ranks must take the same number of steps, so the last is left a sample for each rank.
        As far as the batches allow, that includes the ranks which may join before it."""
        count, size = len(self.dataset), self.num_replicas
        end = min(start + self._batch_size * size, count)
        latest = count - min(ops.max_size(), (self._batch_size - 1) * size)
        return latest if latest < end < count else end

    def _batches(self) -> Iterator[list[int]]:
        count = len(self.dataset)
        order = torch.arange(count, device="cpu")
        if self.shuffle:
            generator = torch.Generator().manual_seed(self.seed + self.epoch)
            order = torch.randperm(count, generator=generator, device="cpu")
        start = self._start
        while start < count:
            end = self._end_of_step(start)
            own = order[start + self.rank : end : self.num_replicas].tolist()
            yield own or [int(order[(start + self.rank) % count])]  # too few were left for all
            start = end


def warn_of_fixed_samplers() -> None:
    """Nothing else would show it, since training seems to go on well. The script's loop decides
    where an epoch goes on, so giving such a sampler the new ranks would not be enough."""
    if any(issubclass(type(each), DistributedSampler) for each in gc.get_objects()):
        warnings.warn(
            "this elastic job has a DistributedSampler, which keeps the ranks that it was made "
            "with. Once a machine is lost or joins, every epoch will skip some samples and repeat "
            "others. Train with gradsum.torch.elastic.ElasticSampler, and make a sampler for "
            "evaluation where it is used; see docs/guides/elastic.md",
            stacklevel=3,
        )


class _Indices(Iterator[int]):
    """BatchSampler ends a batch at StopIteration, and the epoch only at an empty batch. So this
    stops once after a short batch, and then goes on."""

    def __init__(self, batches: Iterable[list[int]], batch_size: int) -> None:
        self._items = (item for batch in batches for item in [*batch, None][:batch_size])

    def __next__(self) -> int:
        if (item := next(self._items)) is None:
            raise StopIteration
        return item
