import numpy as np
import pytest

from trackjax import files, report
from trackjax.errors import InputError


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    (tmp_path / "out.csv").write_text("old")
    with pytest.raises(RuntimeError), files.atomic_output(tmp_path / "out.csv") as scratch:
        scratch.write_text("half")
        raise RuntimeError
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("out.csv", "old")]


def test_an_output_may_not_replace_an_input(tmp_path):
    with pytest.raises(InputError, match="already an input"):
        files.refuse_overwriting(inputs=[tmp_path / "a"], outputs=[None, tmp_path / "b" / ".." / "a"])


def test_arrays_come_back_whole_and_other_formats_are_refused(tmp_path):
    path = tmp_path / "a.h5"
    arrays = {"names": np.array(["é", "b"]), "layer": {"kernel": np.eye(40, dtype=np.float32)}}
    files.write_arrays(path, arrays, kind="things", version=2, metadata={"a": [1]}, compress=True)
    loaded, metadata = files.read_arrays(path, kind="things", version=2)
    np.testing.assert_equal(loaded, arrays)
    assert metadata == {"a": [1]}
    with pytest.raises(InputError, match="holds things, not others"):
        files.read_arrays(path, kind="others", version=2)
    with pytest.raises(InputError, match="upgrade"):
        files.read_arrays(path, kind="things", version=1)
    with pytest.raises(InputError, match="lacks offsets"):
        files.read_arrays(path, kind="things", version=2, required=["offsets"])
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(InputError, match="cannot be read as HDF5"):
        files.read_arrays(path, kind="things", version=2)


def test_a_report_stands_alone_and_keeps_text_as_text(tmp_path):
    figure = report.history_figure([{"step": 1, "loss": 2.0}, {"step": 2, "loss": 1.0}])
    section = report.Section("<i>", "<script>", rows=[{"<b>": "<u>", "x": 0.123456}], figures=[figure], code="<s>")
    report.write_report(tmp_path / "r.html", "<em>", [section])
    page = (tmp_path / "r.html").read_text()
    assert not any(tag in page for tag in ("<i>", "<script>", "<b>", "<u>", "<s>", "<em>", "http"))
    assert "&lt;script&gt;" in page and "0.1235" in page and 'src="data:image/png;base64,' in page
