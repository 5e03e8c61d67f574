"""What gradsum notes about a variable, and the comparison of variables among ranks."""

import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy
import tensorflow as tf

from gradsum import _agreement
from gradsum._group import Group
from gradsum.tensorflow import _graph


@dataclass
class Notes:
    may_differ: bool = False
    is_reduced_early: bool = False  # by a tape or by compute_gradients(), and so before any update
    # Those of the lists of variables that begin with this one.
    schedules: dict[str, _agreement.Schedule] = field(default_factory=dict)


def is_variable(source: Any) -> bool:
    return hasattr(source, "assign")


def name_of(source: Any) -> str:
    if not is_variable(source):
        return "a tensor"
    return str(getattr(source, "path", source.name)).removesuffix(":0")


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


def compare(group_of: Callable[[], Group], variables: Sequence[Any], tag: str) -> tf.Tensor:
    """Ends the job if they differ. Every rank must get here, with variables of the same `tag`."""

    def start(_: str | None, *values: tf.Tensor) -> _graph.Pending:
        group = group_of()
        digests = [
            0 if notes_on(variable).may_differ else _digest(value)
            for variable, value in zip(variables, values, strict=True)
        ]
        comparison = _agreement.Comparison(group, digests, f"{len(digests)} weights, {tag}")

        def conclude() -> list[bool]:
            if differing := comparison.differing():
                remedies = "gradsum.tensorflow", "broadcast_variables()"
                names = [name_of(variable) for variable in variables]
                cause = _agreement.describe_drift(differing, names.__getitem__, *remedies)
                _agreement.fail(group, cause)
            return [True]

        return _graph.Pending(comparison.transfer, conclude)

    values = [tf.convert_to_tensor(variable) for variable in variables]
    return tf.reshape(_graph.perform(start, values, [tf.bool], None)[0], [])


def _digest(value: tf.Tensor) -> int:
    return zlib.crc32(numpy.asarray(value).reshape(-1).view(numpy.uint8))
