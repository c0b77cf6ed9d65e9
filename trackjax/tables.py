"""The one reader and writer of delimited tables, plain or compressed."""

import csv
import dataclasses
import lzma
import zlib
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import polars as pl
from xopen import xopen

from trackjax.errors import InputError
from trackjax.files import PathLike, atomic_output

MAX_UNPACKED_BYTES = 4 * 2**30
_HEADER_SEARCH_BYTES = 2**16
_SEPARATORS = ",;\t|"
_LINE = "\0line"  # No header cell can take this name.


def read_bytes(path: PathLike) -> bytes:
    """Returns a file's content, unpacked if it is compressed."""
    blocks: list[bytes] = []
    try:
        with xopen(path, "rb", threads=0) as stream:
            while block := stream.read(2**24):
                blocks.append(block)
                if sum(map(len, blocks)) > MAX_UNPACKED_BYTES:
                    raise InputError(f"{path} unpacks to more than {MAX_UNPACKED_BYTES // 2**30} GiB; split it")
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise InputError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}") from error
    return b"".join(blocks)


@dataclasses.dataclass(frozen=True)
class Table:
    """A table's cells as text, for a reader that passes on the columns that it does not know."""

    path: PathLike
    cells: pl.DataFrame  # Under the file's own names, with each row's line number last.
    header: list[str]  # The names in lower case, with aliases resolved.

    def where(self, keep: np.ndarray) -> "Table":
        return dataclasses.replace(self, cells=self.cells.filter(keep))

    def text(self) -> dict[str, np.ndarray]:
        """Returns every column as the file has it."""
        return {name: self.cells[name].to_numpy() for name in self.cells.columns[:-1]}

    def columns(self, kinds: Mapping[str, type]) -> dict[str, np.ndarray]:
        """Returns those of the named columns that there are, as `read_table` does."""
        kinds = {name: kind for name, kind in kinds.items() if name.lower() in self.header}
        if repeated := [name for name in kinds if self.header.count(name.lower()) > 1]:
            raise InputError(f"{self.path}: column {repeated[0]} appears twice")
        cells = self.cells.select(_LINE, *(pl.nth(self.header.index(name.lower())).alias(name) for name in kinds))
        cells = _with_decimal_points(self.path, cells, [name for name, kind in kinds.items() if kind is float])
        return {name: _convert(self.path, cells, name, kind) for name, kind in kinds.items()}


def open_table(
    path: PathLike,
    required: Collection[str],
    optional: Collection[str] = (),
    *,
    aliases: Mapping[str, str] | None = None,
    may_be_empty: bool = False,
) -> Table:
    """Returns the rows that have something in one of the named columns.

    The header is the first line that holds every required name, in any case and order. `aliases` gives for a name, in
    lower case, the name that it stands for if the header lacks that one.
    """
    content = read_bytes(path)
    header_line, separator, header = _find_header(path, content, list(required), aliases or {})
    try:
        cells = pl.read_csv(
            content, separator=separator, skip_lines=header_line, infer_schema=False, encoding="utf8-lossy"
        )
    except pl.exceptions.PolarsError as error:
        raise InputError(f"{path} is not a regular table: {str(error).splitlines()[0]}") from error
    if len(set(names := [_bare(name) for name in cells.columns])) == len(names):
        cells.columns = names
    named = [header.index(name.lower()) for name in (*required, *optional) if name.lower() in header]
    cells = (
        cells.select(pl.nth(range(cells.width)).str.strip_chars().fill_null(""))
        .with_columns((pl.row_index() + header_line + 2).alias(_LINE))
        .filter(pl.any_horizontal(pl.nth(index) != "" for index in named))
    )
    if cells.is_empty() and not may_be_empty:
        raise InputError(f"{path} has a header but no rows")
    return Table(path, cells, header)


def read_table(
    path: PathLike,
    required: Mapping[str, type],
    optional: Mapping[str, type] | None = None,
    *,
    may_be_empty: bool = False,
) -> dict[str, np.ndarray]:
    """Returns the named columns: `float` as finite float64, `int` as exact uint64, `str` as text.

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


def _with_decimal_points(path: PathLike, cells: pl.DataFrame, numeric: list[str]) -> pl.DataFrame:
    def first_with(mark: str) -> str | None:
        for name in numeric:
            if len(rows := cells[name].str.contains(mark, literal=True).arg_true()):
                return f"{name} on line {cells[_LINE][rows[0]]} is {cells[name][rows[0]]!r}"
        return None

    if not (comma := first_with(",")):
        return cells
    if point := first_with("."):
        raise InputError(f"{path} mixes commas and points in numbers ({comma}, {point}); drop thousands separators")
    return cells.with_columns(pl.col(numeric).str.replace(",", ".", literal=True))


def _convert(path: PathLike, cells: pl.DataFrame, name: str, kind: type) -> np.ndarray:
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
        bad, wanted = (text == "") | text.str.contains("\ufffd", literal=True), "a name in UTF-8"
    if len(rows := bad.arg_true()):
        raise InputError(f"{path}, line {cells[_LINE][rows[0]]}: {name} is {text[rows[0]]!r}, not {wanted}")
    return values.to_numpy(writable=True)


def write_table(path: PathLike, columns: Mapping[str, Any]) -> None:
    """Writes equal-length columns as CSV atomically, compressed if the name ends in .gz or .xz.

    Floats keep every digit of their dtype. Text that a spreadsheet would run as a formula gets a leading apostrophe.
    """
    table = pl.DataFrame({name: np.asarray(values) for name, values in columns.items()})
    text = pl.col(pl.String)
    is_formula = text.str.contains(r"^[=+\-@\t\r]") & text.cast(pl.Float64, strict=False).is_null()
    table = table.with_columns(pl.when(is_formula).then("'" + text).otherwise(text).name.keep())
    with atomic_output(path) as scratch, xopen(scratch, "wb", threads=0) as stream:
        for start in range(0, max(len(table), 1), 2**20):
            stream.write(table.slice(start, 2**20).write_csv(include_header=start == 0).encode())
