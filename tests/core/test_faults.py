from pathlib import Path
from typing import Annotated

import numpy as np
import pytest

from tests.core import toy
from tests.core.processes import run_python
from tests.core.regression import fit, kernel, short_settings
from trackjax import files, workdirs
from trackjax.commands import Command


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("unbroken")
    return fit(workdir, short_settings()), (workdir / "history.csv").read_text()


def assert_resumes(workdir, unbroken, **options):
    np.testing.assert_array_equal(kernel(fit(workdir, short_settings(), **options)), kernel(unbroken[0]))
    assert (workdir / "history.csv").read_text() == unbroken[1]
    assert not [*workdir.rglob("*-tmp*"), *workdir.glob(".*.*")] and len(list(workdir.glob("*tfevents*"))) == 1


def test_a_run_killed_at_any_moment_resumes_to_the_same_parameters(tmp_path, unbroken, stride=9):
    run_python(f"from tests.core import faults; faults.kill_at_every({stride}, {str(tmp_path)!r})")
    workdirs = list(tmp_path.iterdir())
    assert len(workdirs) > 6 and any(tmp_path.glob("*/checkpoints/*-tmp"))  # Some died inside a checkpoint.
    for workdir in workdirs:
        assert_resumes(workdir, unbroken)


def test_a_full_disk_is_explained_and_loses_nothing(tmp_path, unbroken):
    output = run_python(f"from tests.core import faults; faults.fill_disk({str(tmp_path)!r})")
    assert output.count("the disk has no room for") == 4, output
    for size_bytes in ("0", "600"):
        assert_resumes(tmp_path / size_bytes, unbroken, stop_at=3)  # The checkpoint of step 4 is used.
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["a.csv", "a.h5"]
    assert (tmp_path / "out" / "a.csv").read_text().split() == ["x", "0", "1", "2"]
    assert files.read_arrays(tmp_path / "out" / "a.h5", kind="x", version=1)[0]["x"].tolist() == [0, 1, 2]


def test_a_verb_keeps_its_workdir_from_other_processes_until_it_ends(tmp_path):
    command = Command("demo", "A demo.", default_config=Path(toy.__file__))
    rival = f"""
import pathlib; from tests.core import toy; from trackjax import workdirs
with workdirs.claim(pathlib.Path({str(tmp_path)!r}), toy.get_config()): pass
"""

    @command.verb(example="demo run --workdir=.")
    def run(*, config, workdir: Annotated[Path, "folder"]):
        for _ in ("graph", "network"):
            with workdirs.claim(workdir, config):
                pass
        assert "another run is writing" in run_python(rival, status=1)

    assert command.main(["run", f"--workdir={tmp_path}"]) == 0
    run_python(rival)
