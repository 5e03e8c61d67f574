"""What gradsum notes about a variable, and the comparison of variables among ranks."""

import math
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy
import tensorflow as tf

from gradsum import _agreement
from gradsum._group import Group
from gradsum.tensorflow import _graph

# TensorFlow adds slices with the same index in an order that varies, so ranks round differently.
# Such weights are compared by a projection, which may differ by this share of their norm.
_MARGIN = 1 / 64
_DIRECTION = (2**0.5 * numpy.sin(numpy.arange(1, 1022) ** 2)).astype(numpy.float32)

script_reduces_slices = False  # with allreduce(), which does not know their variables


@dataclass
class Notes:
    may_differ: bool = False
    is_local: bool = False
    is_averaged: bool = False  # since a callback or a hook began to watch it
    has_met_slices: bool = False  # its own or, through clipping, another's; since its broadcast
    is_reduced_early: bool = False  # by a tape or by compute_gradients(), and so before any update
    # Those of the lists of variables that begin with this one.
    schedules: dict[str, _agreement.Schedule] = field(default_factory=dict)


def is_variable(source: Any) -> bool:
    return hasattr(source, "assign")


def name_of(source: Any) -> str:
    if not is_variable(source):
        return "a tensor"
    return str(getattr(source, "path", source.name)).removesuffix(":0")


def bytes_of(tensor: Any) -> int:
    return int((tf.TensorShape(tensor.shape).num_elements() or 0) * tf.as_dtype(tensor.dtype).size)


def notes_on(variable: Any) -> Notes:
    """One of Keras 3's shares them with the tf.Variable inside it."""
    inner = variable if isinstance(variable, tf.Variable) else variable.value
    notes: Notes = vars(inner).setdefault("_gradsum_notes", Notes())
    return notes


def allow_different_weights(variables: Iterable[Any]) -> None:
    """Lets these variables hold different values on different ranks. Their gradients are still
    averaged. Every rank names the same ones."""
    for variable in [variables] if is_variable(variables) else variables:
        notes_on(variable).may_differ = True


def watch(variables: Iterable[Any]) -> None:
    for variable in variables:
        notes_on(variable).is_averaged = False


def is_wrapped(variable: Any) -> bool:
    """Whether a wrapper has had its gradient since watch()."""
    return (notes := notes_on(variable)).is_averaged or notes.is_local


def compare(
    group_of: Callable[[], Group],
    variables: Sequence[Any],
    tag: str,
    *,
    only_unwrapped: bool = False,
) -> tf.Tensor:
    """Ends the job if they differ. Every rank must get here, with variables of the same `tag`."""

    def start(_: str | None, *values: tf.Tensor) -> _graph.Pending:
        group = group_of()
        numbers: list[int | tuple[int, int]] = []
        for variable, value in zip(variables, values, strict=True):
            notes = notes_on(variable)
            if notes.may_differ or (only_unwrapped and is_wrapped(variable)):
                numbers += _agreement.ANY, _agreement.ANY
            elif notes.has_met_slices or script_reduces_slices:
                numbers += _agreement.ANY, _projection(value)
            else:
                numbers += _digest(value), _agreement.ANY
        comparison = _agreement.Comparison(group, numbers, f"{len(values)} weights, {tag}")

        def conclude() -> list[bool]:
            if differing := sorted({i // 2 for i in comparison.differing()}):
                remedies = "gradsum.tensorflow", None if only_unwrapped else "broadcast_variables()"
                names = [name_of(variable) for variable in variables]
                cause = _agreement.describe_drift(differing, names.__getitem__, *remedies)
                _agreement.fail(group, cause)
            return [True]

        return _graph.Pending(comparison.transfer, conclude)

    values = [tf.convert_to_tensor(variable) for variable in variables]
    return tf.reshape(_graph.perform(start, values, [tf.bool], None)[0], [])


def _digest(value: tf.Tensor) -> int:
    return zlib.crc32(numpy.asarray(value).reshape(-1).view(numpy.uint8))


def _projection(value: tf.Tensor) -> tuple[int, int]:
    """Its bounds. Narrow types round too coarsely to have any."""
    if value.dtype not in (tf.float32, tf.float64):
        return _agreement.ANY
    flat = numpy.asarray(value).reshape(-1)
    rest, rows = numpy.split(flat, [len(flat) % len(_DIRECTION)])
    with numpy.errstate(all="ignore"):
        columns = rows.reshape(-1, len(_DIRECTION)).sum(0)
        middle = float(columns @ _DIRECTION + rest @ _DIRECTION[: len(rest)])
        margin = _MARGIN * math.sqrt(numpy.einsum("i,i", flat, flat))
    if not math.isfinite(middle + margin):
        return _agreement.ANY
    return _ordinal(middle - margin), _ordinal(middle + margin)


def _ordinal(number: float) -> int:
    """It grows with the number."""
    return int(numpy.float64(abs(number)).view(numpy.int64)) * (1 if number > 0 else -1)
