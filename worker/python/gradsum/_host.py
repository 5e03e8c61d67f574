"""Small collectives on host memory, which need no framework."""

import ctypes
import hashlib
import json
from collections.abc import Sequence
from typing import Any

from gradsum._group import Group, Operation
from gradsum._library import MAX_NAME_BYTES, MEMORY_HOST, Dtype, Op, Options

_BLOCK_BYTES = 512  # longer values take a second allgather


def encode_name(name: str) -> bytes:
    """A name that is too long for the library ends in a digest of the whole."""
    encoded = name.encode()
    if len(encoded) <= MAX_NAME_BYTES:
        return encoded
    digest = hashlib.sha256(encoded).hexdigest().encode()
    return encoded[: MAX_NAME_BYTES - len(digest)].decode(errors="ignore").encode() + digest


def options_for(shape: Sequence[int], priority: int = 0) -> Options:
    options = Options(ctypes.sizeof(Options), priority, MEMORY_HOST)
    options.shape, options.dimensions = (ctypes.c_int64 * len(shape))(*shape), len(shape)
    return options


def start_maximum(
    group: Group, numbers: Sequence[int], name: str | None = None, priority: int = 0
) -> tuple[Operation, Any]:
    """Also returns the array that will hold the ranks' highest numbers. With a name, it is outside
    the order of the collectives."""
    array = (ctypes.c_int64 * len(numbers))(*numbers)
    call = ("allreduce",) if name is None else ("push_pull", encode_name(name))
    arguments = array, array, len(array), Dtype.I64, Op.MAX
    options = options_for([len(array)], priority)
    return group.start(*call, *arguments, options=options, buffers=array), array


def allgather_json(group: Group, value: object) -> list[Any]:
    """Short values take one round trip."""
    text = json.dumps(value, separators=(",", ":")).encode()
    own, width = len(text).to_bytes(4, "little") + text, _BLOCK_BYTES
    while True:
        table = bytearray(own[:width].ljust(width) * group.size)
        blocks = ((ctypes.c_char * width) * group.size).from_buffer(table)
        arguments = blocks[group.rank], blocks, width, Dtype.U8
        group.start("allgather", *arguments, options=options_for([width]), buffers=blocks).wait()
        rows = [table[start : start + width] for start in range(0, len(table), width)]
        needed = 4 + max(int.from_bytes(row[:4], "little") for row in rows)
        if needed <= width:
            return [json.loads(row[4:]) for row in rows]
        width = needed
