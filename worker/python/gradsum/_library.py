"""gradsum.h and departure.h through ctypes, which releases the GIL for every call."""

import ctypes
import enum
import os
from ctypes import (
    POINTER,
    c_bool,
    c_char_p,
    c_double,
    c_int,
    c_int32,
    c_int64,
    c_size_t,
    c_uint32,
    c_uint64,
    c_void_p,
)
from importlib import resources
from pathlib import Path
from typing import Any

OK, PENDING, REGROUPED = 0, 1, 12
MEMORY_HOST, MEMORY_CUDA = 0, 1
ANY_SOURCE = -1
MAX_NAME_BYTES = 255
WIRES = ("exact", "bf16", "fp16", "int8", "onebit", "topk")  # in the order of gradsum_wire


class Error(RuntimeError):
    """A call was refused, or the job has failed. The message names the node and the cause."""

    __module__ = "gradsum"


class Regrouped(Error):
    """An elastic job has other ranks now, and its unfinished operations are void."""


class Way(enum.IntEnum):
    """Of a departure."""

    FINALIZE = 0
    LEAVE = 1
    GIVE_UP = 2


class Dtype(enum.IntEnum):
    F32 = 0
    F16 = 1
    BF16 = 2
    F64 = 3
    I32 = 4
    I64 = 5
    U8 = 6


class Op(enum.IntEnum):
    SUM = 0
    MEAN = 1
    MIN = 2
    MAX = 3
    BAND = 4
    BOR = 5
    BXOR = 6
    PRODUCT = 7


Interrupted = ctypes.CFUNCTYPE(c_int, c_void_p)


class InitOptions(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("settings", POINTER(c_char_p)),
        ("interrupted", Interrupted),
        ("user", c_void_p),
    )


class GroupOptions(ctypes.Structure):
    _fields_ = (("struct_size", c_size_t), ("name", c_char_p), ("stall_timeout", c_double))


class Options(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("priority", c_int32),
        ("memory", c_int),
        ("stream", c_void_p),
        ("wire", c_int),
        ("use_count", c_uint32),
        ("shape", POINTER(c_int64)),
        ("dimensions", c_uint32),
    )


class Feedback(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("wire", c_int),
        ("count", c_uint64),
        ("residual", c_void_p),
        ("history", c_void_p),
        ("message", c_void_p),
    )


def _operation(*parameters: Any) -> tuple[Any, ...]:
    return (c_int, c_void_p, *parameters, POINTER(Options), POINTER(c_void_p))


_BUFFERS = (c_void_p, c_void_p, c_uint64, c_int)  # input, output, count, type

# The result's type, then those of the parameters.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "version": (c_char_p,),
    "last_error": (c_char_p,),
    "init": (c_int, POINTER(InitOptions), POINTER(c_void_p)),
    "group_create": (
        c_int,
        c_void_p,
        POINTER(c_int),
        c_int,
        POINTER(GroupOptions),
        POINTER(c_void_p),
    ),
    "finalize": (c_int, c_void_p),
    "abort": (None, c_void_p, c_char_p),
    "abort_machine": (None, c_void_p, c_char_p),
    "check": (c_int, c_void_p),
    "set_stall_timeout": (c_int, c_void_p, c_double),
    "rank": (c_int, c_void_p),
    "size": (c_int, c_void_p),
    "local_rank": (c_int, c_void_p),
    "local_size": (c_int, c_void_p),
    "min_size": (c_int, c_void_p),
    "max_staleness": (c_int, c_void_p),
    "commit": (c_int, c_void_p),
    "regroup": (c_int, POINTER(c_void_p)),
    "push_pull": _operation(c_char_p, *_BUFFERS, c_int),
    "allreduce": _operation(*_BUFFERS, c_int),
    "reduce": _operation(*_BUFFERS, c_int, c_int),
    "reduce_scatter": _operation(*_BUFFERS, c_int),
    "broadcast": _operation(*_BUFFERS[1:], c_int),
    "allgather": _operation(*_BUFFERS),
    "gather": _operation(*_BUFFERS, c_int),
    "scatter": _operation(*_BUFFERS, c_int),
    "all_to_all_uneven": _operation(*(c_void_p, POINTER(c_uint64)) * 2, c_int),
    "barrier": _operation(),
    "send": _operation(*_BUFFERS[1:], c_int, c_int64),
    "recv": _operation(*_BUFFERS[1:], c_int, c_int64, POINTER(c_int)),
    "feedback_counts": (c_int, c_int, c_uint64, POINTER(c_uint64), POINTER(c_uint64)),
    "feedback_encode": (c_int, POINTER(Feedback), c_void_p, POINTER(Options)),
    "feedback_decode": (c_int, POINTER(Feedback), c_void_p),
    "wait_for": (c_int, c_void_p, c_double),
    "stream_wait": (c_int, c_void_p, c_void_p),
    "release": (None, c_void_p),
    "departure_create": (c_void_p, c_void_p),
    "departure_plan": (None, c_void_p, c_void_p, c_int),
    "departure_begin": (None, c_void_p, c_char_p),
    "departure_wait": (c_bool, c_void_p, c_double),
    "departure_take_failure": (c_char_p, c_void_p),
    "depart_from_all": (c_int, c_int),
    "depart_at_exit": (None,),
}


def _locate() -> str:
    """A wheel brings its own library. A checkout uses a build folder's, or the installed one."""
    own = resources.files("gradsum") / "libgradsum.so"
    if own.is_file():
        return str(own)
    build = os.environ.get("GRADSUM_BUILD")
    return str(Path(build, "worker/lib/libgradsum.so")) if build else "libgradsum.so.0"


def _load() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(_locate())
    except OSError as error:
        raise ImportError(
            f"cannot load libgradsum: {error}; install gradsum with pip, or name a build folder "
            "in GRADSUM_BUILD"
        ) from None
    for name, (result, *parameters) in _SIGNATURES.items():
        function = getattr(library, f"gradsum_{name}")
        function.restype, function.argtypes = result, parameters
    return library


lib = _load()
VERSION: str = lib.gradsum_version().decode()


def last_error() -> str:
    """The cause of this thread's latest error."""
    return str(lib.gradsum_last_error().decode(errors="replace"))


def has_gpu_module() -> bool:
    """Whether the module for CUDA and NCCL is in one of the places where the library looks."""
    mapped = (
        line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()
    )
    own = next(Path(path).parent for path in mapped if "/libgradsum.so" in path)
    named = filter(None, os.environ.get("GRADSUM_MODULE_PATH", "").split(":"))
    folders = [*map(Path, named), own / "../cuda", own / "gradsum", own / "../../../gradsum"]
    return any((folder / "stage.so").is_file() for folder in folders)
