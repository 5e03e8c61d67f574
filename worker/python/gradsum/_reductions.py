"""Horovod's names for reductions, and the rules for the arguments that go with them."""

import enum
from collections.abc import Sequence

from gradsum._library import Op


class _Other(enum.Enum):
    ADASUM = "Adasum"


Average, Sum, Min, Max, Product, Adasum = Op.MEAN, Op.SUM, Op.MIN, Op.MAX, Op.PRODUCT, _Other.ADASUM
Reduction = Op | _Other


def chosen(average: bool | None, op: Reduction | None) -> Reduction:
    if op is None:
        return Average if average is None or average else Sum
    if average is not None:
        raise ValueError("give either op or average, not both")
    if not isinstance(op, Reduction):
        raise TypeError(f"op must be Average, Sum, Min, Max, Product or Adasum, not {op!r}")
    return op


def checked_splits(shape: Sequence[int], counts: list[int], size: int) -> list[int]:
    """The rows that an alltoall sends to each rank. Without `counts`, all get equally many."""
    if not shape:
        raise ValueError("alltoall cannot split a tensor that has no dimensions")
    rows = shape[0]
    if not counts and rows % size:
        raise ValueError(f"alltoall needs splits: {size} ranks cannot share {rows} rows")
    counts = counts or [rows // size] * size
    are_counts = len(counts) == size and all(type(each) is int and each >= 0 for each in counts)
    if not are_counts or sum(counts) > rows:
        raise ValueError(
            f"alltoall's splits must be {size} counts that add up to at most the tensor's "
            f"{rows} rows, not {counts}"
        )
    return counts
