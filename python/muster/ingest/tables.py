"""Streams a file out of gzip or zstd, and a table as JSONL whose lines have the numbers of the table's rows."""

import csv
import gzip
import io
import itertools
import json
import os
import re
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

from muster.ingest.conversation import SHAPE_KEYS, holds_messages, structured
from muster.ingest.refusal import Refusal, quoted

BLOCK_BYTES = 1 << 18
LONGEST_ROW = 256 << 20
# Text packs to a quarter of its size, and chats that repeat a long prompt to a fiftieth.
MAX_GROWTH = 250
FREE_GROWTH_BYTES = 64 << 20
SEPARATORS = ",\t;|"
QUOTED_CELL = re.compile(rf'(?<![^{SEPARATORS} \n])"([^"]*(?:""[^"]*)*)(?:"|\Z)')
MAX_LINES_ABOVE_HEADER = 20
ENCODINGS = {b"\xff\xfe\0\0": "utf-32", b"\0\0\xfe\xff": "utf-32", b"\xff\xfe": "utf-16", b"\xfe\xff": "utf-16"}


def import_arrow() -> Any:
    # pyarrow would load these if they are installed, which takes longer than reading most files.
    for unused in ("numpy", "pandas"):
        sys.modules.setdefault(unused, None)  # type: ignore[arg-type]
    import pyarrow

    return pyarrow


def check_growth(unpacked: int, packed: int) -> None:
    if unpacked > FREE_GROWTH_BYTES + MAX_GROWTH * packed:
        raise Refusal(
            f"it unpacks to more than {MAX_GROWTH} times its size; if that is right, store it as uncompressed text"
        )


class Unpacked(io.RawIOBase):
    """The content of a compressed file, which may grow only so much."""

    def __init__(self, file: Any, stream: Any) -> None:
        self.file, self.stream, self.size = file, stream, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            count: int = self.stream.readinto(buffer)
        except (OSError, EOFError, zlib.error) as error:
            raise Refusal(f"it cannot be unpacked ({error}); fetch or pack it again") from None
        self.size += count
        check_growth(self.size, self.file.tell())
        return count


def unpack(file: Any) -> Any:
    """Goes by the first bytes, since a file is often named for the compression inside its Parquet."""
    head = file.peek(32)
    if head.startswith(b"version https://git-lfs"):
        raise Refusal("the file is a Git LFS pointer; fetch the data itself with `git lfs pull`")
    if head.startswith(b"\x1f\x8b"):
        return io.BufferedReader(Unpacked(file, gzip.GzipFile(fileobj=file)), BLOCK_BYTES)
    if head.startswith((b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")):
        return io.BufferedReader(Unpacked(file, import_arrow().CompressedInputStream(file, "zstd")), BLOCK_BYTES)
    return file


def key_of(header: str, column: str) -> str:
    name = header.strip().lower()
    return column if name == column.strip().lower() else name


def keys_of(headers: Iterable[str], column: str) -> list[str]:
    keys = [key_of(header, column) for header in headers]
    if repeated := [key for key in SHAPE_KEYS | {column} if keys.count(key) > 1]:
        raise Refusal(f"it has two columns named {quoted(min(repeated))}; rename one")
    return keys


def find_header(lines: list[str], column: str) -> tuple[int, str]:
    """The place of the line that names the most known columns, and its separator."""
    known = SHAPE_KEYS | {column}
    # The words inside a quoted cell, such as the head of a Markdown table, name no columns.
    bare = QUOTED_CELL.sub(
        lambda cell: cell[1] if key_of(cell[1], column) in known else "\n" * cell[1].count("\n"),
        "".join(line[:BLOCK_BYTES].removesuffix("\n") + "\n" for line in lines),
    ).split("\n")

    def count_known(candidate: tuple[int, str]) -> int:
        return len({key_of(cell, column) for cell in bare[candidate[0]].split(candidate[1])} & known)

    best = max(itertools.product(range(len(lines)), SEPARATORS), key=count_known)
    if count_known(best) == 0:
        first = next(line for line in lines if line.strip())
        raise Refusal(
            f"its header {quoted(first.strip())} names no column to read. For conversations, name the columns"
            " instruction and output; for documents, set data.column to the one with the text"
        )
    return best


def lines_of(stream: Any) -> Iterator[str]:
    head = stream.peek(4)
    encoding = next((name for mark, name in ENCODINGS.items() if head.startswith(mark)), "utf-8-sig")
    text = io.TextIOWrapper(stream, encoding, errors="surrogateescape")
    for number in itertools.count(1):
        try:
            line = text.readline(LONGEST_ROW)
            line.encode()
        except UnicodeError:
            raise Refusal(f"line {number}: it is not UTF-8; save the file as UTF-8") from None
        if len(line) == LONGEST_ROW:
            raise Refusal(f"line {number}: it is longer than 256 MiB; keep so long a document in a text file")
        if "\0" in line:
            raise Refusal(f"line {number}: there is a zero byte; save the file as UTF-8")
        if not line:
            return
        yield line


def csv_rows(stream: Any, column: str) -> Iterator[dict[str, Any]]:
    """One for each line of the file. It is empty unless a row starts there."""
    lines = lines_of(stream)
    top = list(itertools.islice(lines, MAX_LINES_ABOVE_HEADER + 1))
    if not any(line.strip() for line in top):
        return
    above, separator = find_header(top, column)
    csv.field_size_limit(LONGEST_ROW)
    spaced = 0 < top[above].count(separator + " ") == top[above].count(separator)
    reader = csv.reader(itertools.chain(top[above:], lines), delimiter=separator, skipinitialspace=spaced, strict=True)
    done = 0
    try:
        keys = keys_of(next(reader), column)
        needed = len(keys) - next(place for place, key in enumerate(reversed(keys)) if key)
        yield from itertools.repeat({}, done := above + reader.line_num)
        for cells in reader:
            # Files that were joined with `cat` repeat their header.
            is_header = len(cells) == len(keys) > 1 and all(
                key_of(cell.lstrip("\ufeff"), column) == key for cell, key in zip(cells, keys, strict=True)
            )
            filled = not is_header and any(cell.strip() for cell in cells)
            if filled and (len(cells) < needed or any(cells[len(keys) :])):
                raise csv.Error(f"it has {len(cells)} cells and the header has {len(keys)}")
            row: dict[str, Any] = dict(zip(keys, cells, strict=False)) if filled else {}
            # The engine would take a string for a document.
            if column != "text" and holds_messages(row.get(column, "")):
                try:
                    row[column] = structured(row[column], column, list)
                except Refusal as refusal:
                    raise Refusal(f"line {done + 1}: {refusal}") from None
            yield row
            yield from itertools.repeat({}, above + reader.line_num - done - 1)
            done = above + reader.line_num
    except csv.Error as error:
        raise Refusal(
            f"line {done + 1}: {error}; put a cell that holds a quote or {quoted(separator)} in quotes, and double the"
            " quotes inside it"
        ) from None


def without_nulls(value: Any) -> Any:
    """A column of objects gives each of them the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(inner) for key, inner in value.items() if inner is not None}
    return [without_nulls(inner) for inner in value] if isinstance(value, list) else value


def arrow_batches(file: Any, form: str) -> Iterator[Any]:
    arrow = import_arrow()
    if form == "arrow" and not file.peek(6).startswith(b"ARROW1"):
        yield from arrow.ipc.open_stream(file)
    elif not file.seekable():
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(file, copy)
            copy.seek(0)
            yield from arrow_batches(copy, form)
    elif form == "arrow":
        reader = arrow.ipc.open_file(file)
        yield from map(reader.get_batch, range(reader.num_record_batches))
    else:
        from pyarrow.parquet import ParquetFile

        table = ParquetFile(file, buffer_size=BLOCK_BYTES, pre_buffer=False)
        for index in range(table.num_row_groups):
            group = table.metadata.row_group(index)
            rows = min(256, 1 + group.num_rows * BLOCK_BYTES // max(group.total_byte_size, 1))
            yield from table.iter_batches(rows, row_groups=[index], use_threads=False)


def arrow_rows(file: Any, form: str, column: str) -> Iterator[dict[str, Any]]:
    try:
        for batch in arrow_batches(file, form):
            keys = keys_of(batch.schema.names, column)
            step = min(256, 1 + batch.num_rows * BLOCK_BYTES // max(batch.nbytes, 1))
            for start in range(0, batch.num_rows, step):
                columns = (values.to_pylist() for values in batch.slice(start, step).columns)
                for cells in zip(*columns, strict=True):
                    filled = any(cell is not None and cell != "" for cell in cells)
                    yield without_nulls(dict(zip(keys, cells, strict=True))) if filled else {}
    except MemoryError:
        raise
    except (import_arrow().ArrowException, OSError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise Refusal(f"it cannot be read as {form.title()} ({cause}); fetch or write it again") from None


def as_json(value: Any) -> Any:
    """For what JSON lacks. Bytes that are no text, such as a picture, stay as their number."""
    try:
        return value.decode() if isinstance(value, bytes) else str(value)
    except UnicodeDecodeError:
        return {"bytes": len(value)}


def read_file(file: Any, form: str, column: str) -> Iterator[bytes]:
    """`form` is csv, parquet, arrow, or bytes for a file that is only unpacked."""
    stream = unpack(file)
    if form == "bytes":
        yield from iter(lambda: stream.read(BLOCK_BYTES), b"")
        return
    packed = os.fstat(file.fileno()).st_size
    encode = json.JSONEncoder(ensure_ascii=False, default=as_json).encode
    block, written = bytearray(), 0
    for row in csv_rows(stream, column) if form == "csv" else arrow_rows(stream, form, column):
        block += encode(row).encode() + b"\n" if row else b"\n"
        if len(block) >= BLOCK_BYTES:
            check_growth(written := written + len(block), packed)
            yield bytes(block)
            block.clear()
    yield bytes(block)
