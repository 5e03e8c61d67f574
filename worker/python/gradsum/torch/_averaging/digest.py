"""Digests that are equal where bits are, on any processor. They are not proof against forgery."""

import collections
import ctypes
import zlib
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors

from gradsum._agreement import digest_of
from gradsum.torch._transfer import as_bytes

_ROW_WORDS = 1021  # a prime, so that it lines up with no layer's width
_ROW_BYTES = 8 * _ROW_WORDS
_SMALL_BYTES = 1 << 18
_BATCH_TENSORS = 32

of_value = digest_of


def of_tensors(tensors: Iterable[Tensor | None]) -> list[int]:
    """One for each. That of None is 0."""
    summaries = [None if tensor is None else _summarize(tensor) for tensor in tensors]
    return [0 if summary is None else 1 + _crc(summary.cpu()) for summary in summaries]


def of_all(tensors: Sequence[Tensor | None]) -> int:
    """One for all, which takes far fewer calls of PyTorch than one for each."""
    present = [tensor for tensor in tensors if tensor is not None]
    with torch.no_grad():
        return of_value(([tensor is None for tensor in tensors], of_tensors(_join_small(present))))


def _join_small(tensors: list[Tensor]) -> Iterator[Tensor]:
    small: dict[object, list[Tensor]] = collections.defaultdict(list)
    for tensor in tensors:
        if tensor.is_sparse or tensor.nbytes > _SMALL_BYTES:
            yield tensor
        else:
            small[tensor.dtype, tensor.device].append(tensor)
    for alike in small.values():
        for start in range(0, len(alike), _BATCH_TENSORS):
            yield _flatten_dense_tensors(alike[start : start + _BATCH_TENSORS])


def is_readable(tensor: Tensor) -> bool:
    """Whether its values are plain memory, unlike those of sparse, meta and quantized tensors."""
    is_dense = tensor.layout == torch.strided and not tensor.is_quantized
    return is_dense and not tensor.is_meta and type(tensor.data) is Tensor


def _summarize(tensor: Tensor) -> Tensor:
    """Shrinks a tensor where it lies, to the sums of the rows and columns of a table of its words.
    Unlike one sum, these change when values move."""
    if tensor.is_sparse:
        entries = tensor.detach().coalesce()
        return torch.cat([_summarize(entries.indices()), _summarize(entries.values())])
    data = as_bytes(tensor.detach().resolve_conj().contiguous())
    whole = data.numel() // _ROW_BYTES * _ROW_BYTES
    if not whole:
        return data
    if data.storage_offset() % 8:
        data = data.clone()
    table = data[:whole].view(torch.int64).view(-1, _ROW_WORDS)
    sums = torch.cat([table.sum(0), table.sum(1)])
    return torch.cat([sums.view(torch.uint8), data[whole:]])


def _crc(data: Tensor) -> int:
    return zlib.crc32(ctypes.string_at(data.data_ptr(), data.nbytes))
