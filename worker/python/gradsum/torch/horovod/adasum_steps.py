"""Combines the ranks' steps, for DistributedOptimizer(op=Adasum)."""

import collections
import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from gradsum._group import Group
from gradsum.torch import ops, process_sets
from gradsum.torch._averaging import agreement
from gradsum.torch._averaging.parameters import NamedParameters
from gradsum.torch.compression import Compressor
from gradsum.torch.horovod import operations


class Combiner:
    def __init__(self, compression: Compressor, ranks: Sequence[int] | None) -> None:
        self.compression = compression
        self.ranks = ranks
        self._schedule = agreement.WeightSchedule()

    @contextlib.contextmanager
    def combining(self, named: NamedParameters) -> Iterator[None]:
        """Replaces this rank's changes to the parameters by the Adasum of all ranks' changes."""
        group = process_sets.subgroup(self.ranks)
        trained = {name: p for name, p in sorted(dict(named).items()) if p.requires_grad}
        starts = {p: p.detach().clone() for p in trained.values()}
        yield
        by_device: dict[torch.device, list[Tensor]] = collections.defaultdict(list)
        for parameter in starts:
            by_device[parameter.device].append(parameter)
        with torch.no_grad():
            for parameters in by_device.values():
                pairs = [self.compression.compress(p - starts[p]) for p in parameters]
                changes = [change for change, _ in pairs]
                ops.synchronize(operations.allreduce(group, changes, operations.Adasum, None))
                for parameter, pair in zip(parameters, pairs, strict=True):
                    parameter.copy_(starts[parameter] + self.compression.decompress(*pair))
        if self._schedule.advance(group, starts):
            _check_weights(group, trained)


def _check_weights(group: Group, named: dict[str, Tensor]) -> None:
    """Unlike agreement.Comparison, it does not need the ranks that are in join()."""
    own = torch.tensor(agreement.weight_digests(named.values()), dtype=torch.int64, device="cpu")
    highest, negated_lowest = own.clone(), -own
    ops.synchronize(operations.allreduce(group, [highest, negated_lowest], operations.Max, None))
    if differing := (highest + negated_lowest).nonzero().flatten().tolist():
        agreement.fail(group, agreement.describe_drift(differing, list(named).__getitem__))
