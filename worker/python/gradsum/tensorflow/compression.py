"""Narrower types for gradients on their way through the network."""

from typing import Any, NamedTuple, Protocol

import tensorflow as tf


class Compressor(Protocol):
    """What compress() returns is summed element by element, and then given to decompress()."""

    def compress(self, tensor: tf.Tensor, /) -> tuple[tf.Tensor, Any]: ...

    def decompress(self, tensor: tf.Tensor, context: Any, /) -> tf.Tensor: ...


class Format(NamedTuple):
    """One in which the library sends sums and means of float32. Anything else travels exactly."""

    name: str

    def compress(self, tensor: tf.Tensor) -> tuple[tf.Tensor, None]:
        return tensor, None

    def decompress(self, tensor: tf.Tensor, context: None) -> tf.Tensor:
        return tensor


def wire_of(compression: Compressor) -> str:
    return compression.name if isinstance(compression, Format) else "exact"


class Compression:
    none: Compressor = Format("exact")
    fp16: Compressor = Format("fp16")
    bf16: Compressor = Format("bf16")
    int8: Compressor = Format("int8")
