"""What MEGAlib's text formats share: events made of lines with a two-letter key, in files that may name others."""

import dataclasses
import io
import os
import re
import zlib
from pathlib import Path
from typing import NamedTuple, NoReturn

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from trackjax import ragged, tables
from trackjax.errors import InputError

MM_PER_CM = 10.0
NAME_COMMENT = "event_name "  # A `CC` line that carries a text id, as a JSON string.
CONE68_PER_SIGMA = 1.515  # For a Gaussian in two dimensions.

_MOST_NESTED_FILES = 100
_TEXT, _KEY = pl.col("text"), pl.col("key")


@dataclasses.dataclass(frozen=True)
class Lines:
    """Lines within events. The columns are `file`, `line`, `event`, `key`, and `text`, which follows the key."""

    table: pl.DataFrame
    paths: list[Path]

    def __len__(self) -> int:
        return len(self.table)

    @property
    def event(self) -> np.ndarray:
        return self.table["event"].to_numpy().astype(np.int64)

    @property
    def text(self) -> pl.Series:
        return self.table["text"]

    def where(self, keep: np.ndarray | pl.Series | pl.Expr) -> "Lines":
        return Lines(self.table.filter(keep), self.paths)

    def keyed(self, key: str) -> "Lines":
        return self.where(_KEY.eq(key))

    def single(self, key: str) -> "Lines":
        """Returns the lines with a key that an event may have only once."""
        found = self.keyed(key)
        found.refuse(np.diff(found.event, prepend=-1) == 0, f"is the second {key} line of one event")
        return found

    def fail(self, row: int, problem: str) -> NoReturn:
        line = self.table.row(row, named=True)
        shown = (line["key"] + line["text"])[:100]
        raise InputError(f"{self.paths[line['file']]}, line {line['line']}: {shown!r} {problem}")

    def refuse(self, bad: ArrayLike, problem: str) -> None:
        """Raises at the first bad line, if there is one."""
        if len(rows := np.flatnonzero(np.asarray(bad))):
            self.fail(int(rows[0]), problem)

    def ragged_numbers(self, *, after: str = "") -> tuple[np.ndarray, np.ndarray]:
        """Returns each line's offset into all the numbers, and those. Spaces separate as semicolons do."""
        self.refuse(self.text.str.contains(r";\s*;"), "has an empty field")
        text = self.text.str.strip_prefix(after)
        fields = text.str.replace_many({";": " ", "\t": " "}).str.split(" ").list.filter(pl.element() != "")
        offsets = ragged.offsets_from_counts(fields.list.len().to_numpy())
        words = fields.explode(empty_as_null=False)
        values = words.cast(pl.Float64, strict=False).to_numpy()
        if len(bad := np.flatnonzero(~np.isfinite(values))):
            self.fail(int(ragged.owners(offsets)[bad[0]]), f"holds {words[int(bad[0])][:30]!r}, not a finite number")
        return offsets, values

    def numbers(self, count: int) -> np.ndarray:
        """Returns `[lines, count]`."""
        offsets, values = self.ragged_numbers()
        self.refuse(np.diff(offsets) != count, f"must hold {count} number{'s' * (count > 1)}")
        return values.reshape(-1, count)


class Content(NamedTuple):
    lines: Lines  # Events count from 0, and each has its `SE` line.
    declared_type: str | None  # What the first file's header says.
    declared_version: str | None
    cut_short: list[Path]


def _unpack(path: Path) -> tuple[bytes, bool]:
    """Returns the content, and whether it comes from a gzip stream that stops early."""
    try:
        return tables.read_bytes(path), False
    except InputError as error:
        if not (isinstance(error.__cause__, EOFError) and (packed := path.read_bytes()).startswith(b"\x1f\x8b")):
            raise
        unpacker = zlib.decompressobj(wbits=31)
        content = unpacker.decompress(packed, tables.MAX_UNPACKED_BYTES)
        if unpacker.eof:  # Several streams in a row, of which this reads only the first.
            raise
        return content, True


def _split(text: str, file: int) -> pl.DataFrame:
    """Returns the lines that are not blank. `mark` is the latest key that opens or closes an event."""
    lines = pl.Series("text", [text]).str.split("\n").explode(empty_as_null=False).to_frame()
    is_mark = _KEY.is_in(["SE", "EN", "IN", "NF"]) & _TEXT.str.contains(r"^(SE\s*\d*|EN|(IN|NF)\s.+)$")
    return (
        lines.with_row_index("line", offset=1)
        .with_columns(_TEXT.str.strip_chars(), file=pl.lit(file, pl.Int32))
        .filter(_TEXT != "")
        .with_columns(key=_TEXT.str.head(2))
        .with_columns(
            _TEXT.str.slice(2), is_mark=is_mark, mark=pl.when(is_mark).then(_KEY).forward_fill().fill_null("")
        )
    )


def _is_whole(last_event: pl.DataFrame, *, mid_line: bool, broken_stream: bool) -> bool:
    """Judges the event at which a file stops. A `.tra` event says what it should hold; a list of hits does not."""
    keys, texts = last_event["key"].to_list(), last_event["text"].to_list()
    # The last number of a CH line is not used, so it need not be whole.
    if mid_line and not (keys[-1] == "CH" and len(texts[-1].split()) == 11 and texts[-1][-1].isdigit()):
        keys = keys[:-1]
    lines = {key: text.strip() for key, text in zip(keys, texts, strict=False)}
    if "ET" not in lines:
        return "HT" in lines and not mid_line and not broken_stream
    if lines["ET"] == "CO":
        return lines.get("SQ") == str(keys.count("CH"))
    return "PP" in lines if lines["ET"] == "PH" else "TI" in lines


class _Gatherer:
    """Reads a file and those that it names, in MEGAlib's order."""

    def __init__(self) -> None:
        self.paths: list[Path] = []
        self.parts: list[pl.DataFrame] = []
        self.cut_short: list[Path] = []
        self.header: dict[str, str] = {}

    def add(self, path: Path, depth: int = 0) -> None:
        table = self._read(path)
        start = 0
        for row in table.select(pl.arg_where(pl.col("is_mark") & _KEY.is_in(["IN", "NF"]))).to_series():
            self.parts.append(table[start:row])
            self.add(self._named_by(Lines(table[row], self.paths), path, depth), depth + 1)
            start = row
        self.parts.append(table[start:])

    def _read(self, path: Path) -> pl.DataFrame:
        content, broken_stream = _unpack(path)
        text = io.TextIOWrapper(io.BytesIO(content), "utf-8-sig", errors="replace").read()
        if not text.strip():
            raise InputError(f"{path} is empty")
        if "STARTBINARYSTREAM" in text[:10_000]:
            raise InputError(f"{path} is in MEGAlib's binary form; have it written as text")
        for key, value in re.findall(r"^(Type|Version)[ \t]+(\w+)", text[:10_000], re.MULTILINE):
            self.header.setdefault(key, value.lower())
        table = _split(text, len(self.paths))
        self.paths.append(path)
        if not table["is_mark"].any():
            raise InputError(f"{path} is not a MEGAlib file in UTF-8, or stops before its events: it has no SE line")
        outside = Lines(table, self.paths).where((pl.col("mark") != "SE") & _KEY.is_in(["HT", "CH", "ET"]))
        outside.refuse(outside.text.str.contains(r"^(sim)?\s"), "lies outside any event; is an SE line missing?")
        if table["mark"][-1] == "SE":
            self.cut_short.append(path)
            start = table["is_mark"].arg_true()[-1]
            if not _is_whole(table[start:], mid_line=bool(text.rpartition("\n")[2]), broken_stream=broken_stream):
                return table[:start]
        return table

    def _named_by(self, line: Lines, parent: Path, depth: int) -> Path:
        named = parent.parent / line.text[0].strip()
        # Unlike `Path.is_file`, this does not raise at a name that no file could have.
        found = next((path for path in (named, Path(f"{named}.gz")) if os.path.isfile(path)), None)  # noqa: PTH113
        if found is None:
            line.fail(0, f"names a file that is not there: {named}")
        if any(found.samefile(path) for path in self.paths):
            line.fail(0, "names a file that has been read already")
        if depth >= _MOST_NESTED_FILES:
            line.fail(0, f"makes a chain of over {_MOST_NESTED_FILES} files; list them with IN lines in one")
        return found


def read_lines(path: Path) -> Content:
    """Returns the lines of all whole events, following `IN` and `NF`."""
    gatherer = _Gatherer()
    gatherer.add(path)
    opens = pl.col("is_mark")
    table = (
        pl.concat(gatherer.parts)
        .filter(pl.col("mark") == "SE")
        .filter(~(opens & opens.shift(-1, fill_value=True)))  # MEGAlib leaves a bare SE before NF.
        .with_columns(event=opens.cum_sum() - 1)
    )
    lines = Lines(table, gatherer.paths)
    lines.refuse((table["key"] == "SE") & ~table["is_mark"], "is not a plain SE line")
    return Content(lines, gatherer.header.get("Type"), gatherer.header.get("Version"), gatherer.cut_short)
