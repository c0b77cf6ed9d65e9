"""The one reader and writer of delimited tables, plain or compressed."""

import contextlib
import csv
import dataclasses
import io
import itertools
import lzma
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from xopen import xopen

from trackjax.errors import InputError
from trackjax.files import PathLike, atomic_output

MAX_UNPACKED_BYTES = 4 * 2**30
_BLOCK_BYTES = 2**24
_ROWS_PER_WRITE = 2**14
_HEADER_SEARCH_BYTES = 2**16
_SEPARATORS = ",;\t|"
_FORMULA = r"^[=+\-@\t\r]"
_LINE = "\0line"  # No header cell can take this name.


def _blocks(path: PathLike) -> Iterator[bytes]:
    total_bytes = 0
    try:
        with xopen(path, "rb", threads=0) as stream:
            while block := stream.read(_BLOCK_BYTES):
                if (total_bytes := total_bytes + len(block)) > MAX_UNPACKED_BYTES:
                    raise InputError(f"{path} unpacks to more than {MAX_UNPACKED_BYTES // 2**30} GiB; split it")
                yield block
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise InputError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}") from error


def read_bytes(path: PathLike) -> bytes:
    """Returns a file's content, unpacked if it is compressed."""
    return b"".join(_blocks(path))


def opening_bytes(path: PathLike) -> bytes:
    """Returns as much of a file, unpacked, as is searched for a header."""
    return next(_blocks(path), b"")[:_HEADER_SEARCH_BYTES]


def _whole_rows(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Cuts blocks anew, at line ends that are not within quotes."""
    waiting: list[bytes | memoryview] = []
    quotes = 0
    for block in blocks:
        end = block.rfind(b"\n") + 1
        if b'"' in block or quotes % 2:
            quotes += block.count(b'"')
            end = 0 if (quotes - block.count(b'"', end)) % 2 else end
        if end:
            yield b"".join([*waiting, memoryview(block)[:end]])
            waiting = []
        waiting.append(block[end:])
    yield b"".join(waiting)


class Names(NamedTuple):
    """A column of text that repeats, as `distinct[index_of_row]`, which spares a Python string for each row."""

    distinct: np.ndarray
    index_of_row: np.ndarray


@dataclasses.dataclass(frozen=True)
class Table:
    """A table's cells as text, for a reader that passes on the columns that it does not know."""

    path: PathLike
    cells: pl.DataFrame  # Under the file's own names, with each row's line number last.
    header: list[str]  # The names in lower case, with aliases resolved.
    marks: dict[str, str]  # Where a number first has a comma or a point, in any chunk of the file.
    separator: str

    def where(self, keep: np.ndarray) -> "Table":
        return dataclasses.replace(self, cells=self.cells.filter(keep))

    def text(self) -> dict[str, np.ndarray]:
        """Returns every column as the file has it."""
        return {name: self.cells[name].to_numpy() for name in self.cells.columns[:-1]}

    def columns(self, kinds: Mapping[str, type]) -> dict[str, Any]:
        """Returns those of the named columns that there are, as `read_table` does."""
        kinds = {name: kind for name, kind in kinds.items() if name.lower() in self.header}
        if repeated := [name for name in kinds if self.header.count(name.lower()) > 1]:
            raise InputError(f"{self.path}: column {repeated[0]} appears twice")
        cells = self.cells.select(_LINE, *(pl.nth(self.header.index(name.lower())).alias(name) for name in kinds))
        numeric = [name for name, kind in kinds.items() if kind is float]
        if self.separator != ";" and not self.marks:
            _refuse_thousands(self.path, cells, numeric)
        cells = _with_decimal_points(self.path, cells, numeric, self.marks)
        return {name: _convert(self.path, cells, name, kind) for name, kind in kinds.items()}


def _cells(path: PathLike, content: bytes, separator: str, first_line: int) -> pl.DataFrame:
    try:
        cells = pl.read_csv(content, separator=separator, infer_schema=False, encoding="utf8-lossy")
    except pl.exceptions.PolarsError as error:
        raise InputError(
            f"{path} is not a regular table: from line {first_line} on, a row has more cells than the header, "
            "or a quotation mark is not closed"
        ) from error
    if len(set(names := [_bare(name) for name in cells.columns])) == len(names):
        cells.columns = names
    cells = cells.select(pl.nth(range(cells.width)).str.strip_chars().fill_null(""))
    return cells.with_columns((pl.row_index() + first_line).alias(_LINE))


def table_chunks(
    path: PathLike,
    required: Collection[str],
    optional: Collection[str] = (),
    *,
    aliases: Mapping[str, str] | None = None,
    may_be_empty: bool = False,
) -> Iterator[Table]:
    """Yields the rows that have something in one of the named columns, some megabytes at a time; a chunk may be empty.

    The header is the first line that holds every required name, in any case and order. `aliases` gives for a name, in
    lower case, the name that it stands for if the header lacks that one.
    """
    blocks = _blocks(path)
    opening = next(blocks, b"")
    header_line, separator, header = _find_header(path, opening, list(required), aliases or {})
    heading, body = opening.split(b"\n", header_line)[-1].partition(b"\n")[::2]
    named = [header.index(name.lower()) for name in (*required, *optional) if name.lower() in header]
    line, has_rows, marks = header_line + 2, False, dict[str, str]()
    for rows in _whole_rows(itertools.chain([body], blocks)):
        cells = _cells(path, heading + b"\n" + rows, separator, line)
        line += len(cells)
        cells = cells.filter(pl.any_horizontal(pl.nth(index) != "" for index in named))
        has_rows |= not cells.is_empty()
        yield Table(path, cells, header, marks, separator)
    if not (has_rows or may_be_empty):
        raise InputError(f"{path} has a header but no rows")


def open_table(path: PathLike, required: Collection[str], optional: Collection[str] = (), **options: Any) -> Table:
    """Returns all of `table_chunks` as one."""
    chunks = list(table_chunks(path, required, optional, **options))
    return dataclasses.replace(chunks[0], cells=pl.concat(chunk.cells for chunk in chunks))


def read_table(
    path: PathLike,
    required: Mapping[str, type],
    optional: Mapping[str, type] | None = None,
    *,
    may_be_empty: bool = False,
) -> dict[str, np.ndarray]:
    """Returns the named columns: `float` as finite float64, `int` as exact uint64, `str` as text or else `Names`.

    The header is the first line that holds every required name, in any case and order. Optional columns that are
    absent are left out of the result.
    """
    table = open_table(path, required, optional or {}, may_be_empty=may_be_empty)
    return table.columns({**required, **(optional or {})})


def _bare(cell: str) -> str:
    return cell.strip().removeprefix("#").strip()  # NumPy marks a header so.


def _find_header(
    path: PathLike, content: bytes, required: list[str], aliases: Mapping[str, str]
) -> tuple[int, str, list[str]]:
    """Returns the header's line index, its separator and its cells in lower case."""
    text = content[:_HEADER_SEARCH_BYTES].decode("utf-8-sig", errors="replace")
    if not text.strip():
        raise InputError(f"{path} is empty")
    fewest_missing = required
    for index, line in enumerate(text.split("\n")):
        for separator in _SEPARATORS:
            cells = next(csv.reader(line.splitlines()[:1], delimiter=separator, skipinitialspace=True), [])
            own = [_bare(cell).lower() for cell in cells]
            header = [name if aliases.get(name, name) in own else aliases[name] for name in own]
            missing = [name for name in required if name.lower() not in header]
            if not missing:
                if "\r" in line.rstrip():
                    raise InputError(f"{path} ends its lines with a bare carriage return; save it with LF or CRLF")
                return index, separator, header
            fewest_missing = min(fewest_missing, missing, key=len)
    if fewest_missing == required:
        raise InputError(f"{path} is not a UTF-8 table with the columns {', '.join(required)}")
    raise InputError(f"{path}: missing column {', '.join(fewest_missing)}")


def _refuse_thousands(path: PathLike, cells: pl.DataFrame, numeric: list[str]) -> None:
    """Raises if every comma in a number could as well stand between thousands. Semicolons imply decimal commas."""
    with_commas = [cells[name].filter(cells[name].str.contains(",", literal=True)) for name in numeric]
    if any(map(len, with_commas)) and (text := pl.concat(with_commas)).str.contains(r"^-?[1-9]\d{0,2},\d{3}$").all():
        raise InputError(f"{path}: the comma in {text[0]!r} could be decimal or between thousands; use points")


def _with_decimal_points(
    path: PathLike, cells: pl.DataFrame, numeric: list[str], marks: dict[str, str]
) -> pl.DataFrame:
    for mark, name in itertools.product(",.", numeric):
        if mark not in marks and len(rows := cells[name].str.contains(mark, literal=True).arg_true()):
            marks[mark] = f"{name} on line {cells[_LINE][rows[0]]} is {cells[name][rows[0]]!r}"
    if not (comma := marks.get(",")):
        return cells
    if point := marks.get("."):
        raise InputError(f"{path} mixes commas and points in numbers ({comma}, {point}); drop thousands separators")
    return cells.with_columns(pl.col(numeric).str.replace(",", ".", literal=True))


def _convert(path: PathLike, cells: pl.DataFrame, name: str, kind: type) -> np.ndarray | Names:
    text = cells[name]
    if kind is float:
        values = text.cast(pl.Float64, strict=False)
        bad, wanted = ~values.is_finite().fill_null(False), "a finite number"
    elif kind is int:
        # Up to 15 digits, a whole number has come through a float unharmed.
        values = text.str.replace(r"^(\d{1,15})\.00?$", "${1}").cast(pl.UInt64, strict=False)
        bad, wanted = values.is_null(), "a whole number with all its digits (spreadsheets round long ids)"
    else:
        values = text
        bad = (text == "") | text.str.contains(r"\ufffd|^\d[.,]\d+E\+\d\d$")
        wanted = "a name in UTF-8, or a number with all its digits (spreadsheets round long ids)"
    if len(rows := bad.arg_true()):
        raise InputError(f"{path}, line {cells[_LINE][rows[0]]}: {name} is {text[rows[0]]!r}, not {wanted}")
    if kind is Names:
        distinct = text.unique()
        return Names(distinct.to_numpy(), text.cast(pl.Enum(distinct)).to_physical().to_numpy())
    return values.to_numpy(writable=True)


def _without_formulas(table: pl.DataFrame) -> pl.DataFrame:
    text = pl.col(pl.String)
    is_formula = text.str.contains(_FORMULA) & text.cast(pl.Float64, strict=False).is_null()
    table = table.with_columns(pl.when(is_formula).then("'" + text).otherwise(text).name.keep())
    return table.rename(lambda name: f"'{name}" if re.match(_FORMULA, name) else name)


@contextlib.contextmanager
def table_writer(path: PathLike) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Yields a function that appends equal-length columns to a CSV file, which appears only if the block succeeds.

    It is compressed if the name ends in .gz or .xz. Floats keep every digit of their dtype. Text that a spreadsheet
    would run as a formula gets a leading apostrophe.
    """
    writes = itertools.count()

    def append(columns: Mapping[str, Any]) -> None:
        table = _without_formulas(pl.DataFrame({name: np.asarray(values) for name, values in columns.items()}))
        for start in range(0, max(len(table), 1), _ROWS_PER_WRITE):
            table.slice(start, _ROWS_PER_WRITE).write_csv(text := io.BytesIO(), include_header=next(writes) == 0)
            stream.write(text.getbuffer())

    with atomic_output(path) as scratch, xopen(scratch, "wb", threads=0) as stream:
        yield append


def write_table(path: PathLike, columns: Mapping[str, Any]) -> None:
    """Writes one chunk with `table_writer`."""
    with table_writer(path) as append:
        append(columns)
