import gzip
import sys

import h5py
import hypothesis
import numpy as np
import pytest
from hypothesis import strategies

from tests.core.processes import run_python
from trackjax import files, ragged, streams, tables
from trackjax.errors import InputError

FORMAT = {"kind": "things", "version": 1}
FULL_DISK = """
import resource, sys, numpy as np
from trackjax import streams
from trackjax.errors import InputError

resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
try:
    with streams.array_writer(sys.argv[1], kind="things", version=1) as append:
        for _ in range(100):
            append({"x": np.arange(1000)})
except InputError as error:
    print(error)
"""


def read_all(path, limit):
    with files.opening_hdf5(path, **FORMAT) as (file, _):
        return list(streams.read_chunks(file, limit, per_item=["name", "more/size", "absent"], per_row=["xyz"]))


@hypothesis.given(
    counts=strategies.lists(strategies.integers(0, 9), max_size=12),
    limit=strategies.builds(streams.Limit, strategies.integers(1, 5), strategies.integers(1, 12)),
)
def test_a_file_copied_in_chunks_is_the_same_and_no_chunk_is_too_large(tmp_path_factory, counts, limit):
    folder, counts = tmp_path_factory.mktemp("copy"), np.array(counts, int)
    whole = {
        "offsets": ragged.offsets_from_counts(counts),
        "xyz": np.arange(3 * counts.sum(), dtype=np.float32).reshape(-1, 3),
        "name": np.array(["é" * number for number in range(len(counts))], str),
        "more": {"size": counts},
    }
    files.write_arrays(folder / "a.h5", whole, **FORMAT)
    with streams.array_writer(folder / "b.h5", **FORMAT, metadata={"a": 1}, fixed={"scale": 2.0}) as append:
        for arrays, span in read_all(folder / "a.h5", limit):
            items = len(arrays["name"])
            assert items <= limit.items and (len(arrays["xyz"]) <= limit.rows or items == 1)
            np.testing.assert_array_equal(arrays["xyz"], whole["xyz"][span.rows])
            append({"more": {"size": arrays.pop("more/size")}} | arrays)
    np.testing.assert_equal(files.read_arrays(folder / "b.h5", **FORMAT), (whole | {"scale": 2.0}, {"a": 1}))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"offsets": [0, 1, 3, 2, 4]}, "item 2 ends out of order"),
        ({"offsets": [0, 1, 99, 3, 4]}, "item 1 ends out of order"),
        ({"offsets": [0, 1, 2, 3, 5]}, "offsets must be 5 whole numbers that rise from 0 to 4"),
        ({"offsets": np.arange(5.0)}, "offsets must be 5 whole numbers"),
        ({"more/size": np.arange(5)}, "more/size has 5 rows, but name has 4"),
        ({"xyz": 1.0}, "xyz must be an array"),
    ],
)
def test_arrays_that_do_not_fit_together_are_refused(tmp_path, change, message):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update({"offsets": np.arange(5), "xyz": np.ones((4, 3)), "name": np.arange(4)} | change)
    with pytest.raises(InputError, match=message):
        read_all(tmp_path / "a.h5", streams.Limit(items=2))


@pytest.mark.skipif(sys.platform == "win32", reason="limits the size of files")
def test_a_disk_that_fills_midway_is_explained_and_the_old_file_stays(tmp_path):
    (tmp_path / "a.h5").write_text("old")
    assert run_python(FULL_DISK, tmp_path / "a.h5").startswith("the disk has no room for")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a.h5", "old")]


@pytest.mark.parametrize("block_bytes", [24, 25, 31, 47, 1000])
def test_a_table_is_the_same_wherever_its_blocks_end(tmp_path, monkeypatch, block_bytes):
    monkeypatch.setattr(tables, "_BLOCK_BYTES", block_bytes)
    names = ["a", 'two\nlines, "quoted"', "é", "b"] * 5
    with tables.table_writer(tmp_path / "t.csv.gz") as append:
        append({"name": np.array([], str), "x": np.array([])})
        for start in range(0, 20, 7):
            append({"name": names[start : start + 7], "x": np.arange(20)[start : start + 7] / 4})
    assert gzip.decompress((tmp_path / "t.csv.gz").read_bytes()).count(b"name,x") == 1
    table = tables.read_table(tmp_path / "t.csv.gz", {"name": str, "x": float})
    np.testing.assert_equal(table, {"name": names, "x": np.arange(20) / 4})


@pytest.mark.parametrize(
    ("last", "message"),
    [("x;nan", "line 44: x is 'nan'"), ("x;0.5", "x on line 3 is '0,5', x on line 44 is '0.5'")],
)
def test_a_bad_cell_in_a_late_block_is_named_by_its_line_in_the_file(tmp_path, monkeypatch, last, message):
    monkeypatch.setattr(tables, "_BLOCK_BYTES", 23)
    (tmp_path / "t.csv").write_text('A "title\nname;x\na;0,5\n' + "b;1\r\n\n" * 20 + last)
    with pytest.raises(InputError, match=message):
        for chunk in tables.table_chunks(tmp_path / "t.csv", ["name", "x"]):
            chunk.columns({"x": float})
