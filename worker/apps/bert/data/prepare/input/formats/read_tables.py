"""Gives tables.c the text column of each Parquet or Arrow file that stdin lists."""

import mmap
import os
import struct
import sys
from collections.abc import Iterator
from typing import Any, BinaryIO

# One thread reads. Arrow's pools, and NumPy's, would otherwise have one for each core of the host.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", ARROW_IO_THREADS="1")
# Arrow's own allocator holds on to what is freed.
os.environ["ARROW_DEFAULT_MEMORY_POOL"] = "system"

import pyarrow as pa  # noqa: E402
import pyarrow.parquet as pq  # noqa: E402

HEADER = struct.Struct("=qQ")
END_OF_TABLE = -1
ROWS_AT_ONCE = 64
TEXT_TYPES = ("string", "large_string", "string_view", "null")

# Some rows of the column, and about how many of the file's bytes have been read.
Pieces = Iterator[tuple[Any, int]]


def find_column(schema: Any, field: str) -> str:
    names: list[str] = [name for name in (field, *schema.names) if name in schema.names]
    name = next((name for name in names if name.lower() == field.lower()), None)
    if name is None:
        sys.exit(
            f'no column "{field}"; name the one that holds the text with --text-field '
            f"(the columns are {', '.join(names)})"
        )
    kind = schema.field(name).type
    if str(kind.value_type if pa.types.is_dictionary(kind) else kind) not in TEXT_TYPES:
        sys.exit(f'the column "{name}" holds {kind}, not strings')
    return name


def parquet_pieces(file: BinaryIO, size: int, field: str, only_check: bool) -> Pieces:
    # With a buffer it reads page by page, and not a whole row group, which may be the whole file.
    table = pq.ParquetFile(
        file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
    )
    name, done = find_column(table.schema_arrow, field), 0
    if only_check:
        return
    for batch in table.iter_batches(ROWS_AT_ONCE, columns=[name], use_threads=False):
        done += len(batch)
        yield batch[name], size * done // table.metadata.num_rows


def arrow_pieces(file: BinaryIO, size: int, field: str, only_check: bool) -> Pieces:
    """A batch may be the whole file, so it is mapped, and its pages are let go once read."""
    mapped = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)
    source = pa.BufferReader(pa.py_buffer(mapped))
    if mapped[:6] == b"ARROW1":
        table = pa.ipc.open_file(source)
        batches = map(table.get_batch, range(table.num_record_batches))
    else:
        table = batches = pa.ipc.open_stream(source)
    name, done = find_column(table.schema, field), 0
    if only_check:
        return
    for batch in batches:
        for start in range(0, len(batch), ROWS_AT_ONCE):
            piece = batch[name].slice(start, ROWS_AT_ONCE)
            piece.validate(full=True)
            yield piece, min(size, done + batch.nbytes * start // len(batch))
            mapped.madvise(mmap.MADV_DONTNEED)
        done += batch.nbytes


def send(path: bytes, field: str, only_check: bool, output: BinaryIO) -> None:
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        pieces = parquet_pieces if file.read(4) == b"PAR1" else arrow_pieces
        for column, offset in pieces(file, size, field, only_check):
            for text in map(str.encode, filter(None, column.to_pylist())):
                output.write(HEADER.pack(len(text), offset))
                output.write(text)
    output.write(HEADER.pack(END_OF_TABLE, size))
    output.flush()


def main(task: str, field: str) -> None:
    with open(sys.stdout.fileno(), "wb", buffering=1 << 16, closefd=False) as output:
        for path in sys.stdin.buffer.read().split(b"\0")[:-1]:
            try:
                send(path, field, task == "check", output)
            except (pa.ArrowException, OSError, UnicodeError) as error:
                sys.exit(f"the file is damaged, cut short or unreadable ({error})")


if __name__ == "__main__":
    main(*sys.argv[1:])
