"""The verbs, and the files that they read and write."""

import json
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

import acts_nav_jax as nav
from acts_nav_jax.cli import main
from acts_nav_jax.io.tracks import read_steps
from acts_nav_jax.tracks import steps_of
from tests.acts_nav import detectors
from trackjax import tables
from trackjax.errors import InputError

QUICK = f"--config={Path(__file__).parents[2] / 'configs' / 'acts_nav_generic.py'}:quick"


def acts_nav(*words):
    return main(list(map(str, words)))


def write_particles(path, position, direction, qop, **more):
    momentum = direction / np.where(qop == 0, 1, np.abs(qop))[:, None]
    columns = dict(zip(("vx", "vy", "vz", "px", "py", "pz"), [*position.T, *momentum.T], strict=True))
    tables.write_table(path, columns | {"q": np.sign(qop)} | more)
    return path


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run on discs and cylinders, with kinked tracks."""
    folder = tmp_path_factory.mktemp("run")
    geometry = detectors.write_detectors_csv(folder / "detectors.csv", detectors.discs_and_cylinders())
    kinks = "--config.material.scattering=True", "--config.material.energy_loss=True"
    assert acts_nav("run", QUICK, f"--workdir={folder}", f"--geometry={geometry}", *kinks) == 0
    return folder


def test_run_learns_a_new_detector(trained):
    metrics = json.loads((trained / "metrics.json").read_text())
    assert metrics["top1"] > 0.95 > metrics["weighted_graph"]["top1"]
    assert metrics["navigation"]["learned"]["found"] > 0.999
    assert (trained / "report.html").read_text().count("<img") == 3


def test_simulated_tracks_can_be_evaluated_and_shown(trained, tmp_path):
    tracks, geometry = tmp_path / "tracks.h5", f"--geometry={trained / 'detectors.csv'}"
    kinks = "--config.material.scattering=True", "--config.material.energy_loss=True"
    assert acts_nav("simulate", "--tracks=300", f"--out={tracks}", geometry, *kinks) == 0
    assert acts_nav("evaluate", tracks, f"--model={trained}", f"--out={tmp_path / 'metrics.json'}") == 0
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert 0.9 < metrics["top1"] <= metrics["top2"] <= metrics["top3"] <= metrics["top5"] <= metrics["top10"] <= 1
    assert metrics["navigation"]["exact"]["error_max_mm"] == 0  # The file's own kinks were repeated.
    assert acts_nav("show", tracks, geometry, f"--out={tmp_path / 'tracks.png'}") == 0
    assert (tmp_path / "tracks.png").read_bytes().startswith(b"\x89PNG")


def test_navigate_writes_what_the_python_call_returns(shipped, tmp_path):
    particles = detectors.particles(0, 50, spread_mm=1)
    assert acts_nav("navigate", write_particles(tmp_path / "p.csv", *particles), f"--out={tmp_path / 'hits.csv'}") == 0
    assert (tmp_path / "hits.csv").read_text().startswith("track,geometry_id,x_mm,y_mm,z_mm,")
    table = tables.read_table(tmp_path / "hits.csv", {"track": int, "geometry_id": int, "z_mm": float, "loc1": float})
    hits = shipped.navigate(*particles)
    np.testing.assert_array_equal(table["track"], hits.track)
    np.testing.assert_array_equal(table["geometry_id"], hits.geometry_id)
    np.testing.assert_allclose([table["z_mm"], table["loc1"]], [hits.position_mm[:, 2], hits.local[:, 1]], atol=1e-3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model={model}", "--config.field.kind=solenoid"], "the model is for a constant field"),
        (["--model={model}", "--geometry={other}"], "another geometry: 24 modules against 150"),
        (["--geometry={other}", "--config.navigate.method=learned"], "no model for this geometry"),
        (["--config.field.coils=3"], "does not apply to a constant field"),
        (["--model=nowhere"], "no such file"),
        (["--out={particles}"], "already an input"),
    ],
)
def test_navigate_refuses_in_one_line_and_writes_nothing(trained, tmp_path, capsys, flags, message):
    names = {
        "model": trained,
        "particles": write_particles(tmp_path / "p.csv", *detectors.particles(0, 3)),
        "other": detectors.write_detectors_csv(tmp_path / "other.csv", detectors.telescope_along_x()),
    }
    assert (
        acts_nav("navigate", names["particles"], f"--out={tmp_path / 'hits.csv'}", *(f.format(**names) for f in flags))
        == 1
    )
    assert message in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["other.csv", "p.csv"]


def test_geometry_summarises_and_converts(trained, tmp_path, capsys):
    assert acts_nav("geometry", trained / "detectors.csv", f"--out={tmp_path / 'table.h5'}") == 0
    assert "12 sensitive Annulus" in capsys.readouterr().out
    assert nav.read_geometry(tmp_path / "table.h5").difference_from(detectors.discs_and_cylinders()) is None


@pytest.fixture(scope="module")
def tracks(shipped):
    start = nav.Particles(*detectors.particles(1, 21, spread_mm=1, min_gev=1)).take(slice(1, 10))
    return nav.Tracks(start, shipped.navigate(*start, passive=True))


def assert_steps_on_modules(steps, tracks, shipped):
    expected = steps_of(nav.Tracks(tracks.start, shipped.navigate(*tracks.start)))
    for name, values in expected._asdict().items():
        if values.dtype.kind == "f":
            np.testing.assert_allclose(getattr(steps, name), values, atol=1e-3)
        else:
            np.testing.assert_array_equal(getattr(steps, name), values)


def test_shuffled_acts_hits_become_steps(shipped, tracks, tmp_path):
    start, hits = tracks
    write_particles(tmp_path / "event-particles.csv", *start, particle_id=90 - np.arange(9))
    columns = {"particle_id": 90 - hits.track, "geometry_id": hits.geometry_id}
    columns["index"] = np.arange(len(hits.qop)) - hits.offsets[hits.track]
    columns |= zip(
        ("tx", "ty", "tz", "tpx", "tpy", "tpz"),
        [*hits.position_mm.T, *hits.direction.T / np.abs(hits.qop)],
        strict=True,
    )
    order = np.random.default_rng(0).permutation(len(hits.qop))
    tables.write_table(tmp_path / "event-hits.csv", {name: values[order] for name, values in columns.items()})
    assert_steps_on_modules(read_steps(tmp_path, shipped.geometry)[0], tracks, shipped)
    write_particles(tmp_path / "quiet-particles_simulated.csv", *start, particle_id=np.arange(9))
    (tmp_path / "quiet-hits.csv").write_text(",".join(columns) + "\n")
    assert read_steps(tmp_path, shipped.geometry)[0].track.max() == 17
    with pytest.raises(InputError, match="one event's"):
        read_steps(tmp_path, shipped.geometry, particles=tmp_path / "event-particles.csv")


@pytest.mark.parametrize("year", [2021, 2026])
def test_the_authors_log_becomes_steps(shipped, tracks, tmp_path, year):
    steps = steps_of(tracks)
    steps = steps.take(steps.next_id != 0)
    low = np.uint64(2**28 - 1)
    ids = [
        values & ~low | (values & low) >> np.uint64(8 * (year == 2021)) for values in (steps.geometry_id, steps.next_id)
    ]
    names = ("start_id", "end_id", "pos_x", "pos_y", "pos_z", "dir_x", "dir_y", "dir_z", "qop")
    columns = dict(zip(names, [*ids, *steps.position_mm.T, *steps.direction.T, steps.qop], strict=True))
    tables.write_table(tmp_path / "log.csv", columns)
    assert_steps_on_modules(read_steps(tmp_path / "log.csv", shipped.geometry)[0], tracks, shipped)
    tables.write_table(tmp_path / "log.csv", {name: values[::-1] for name, values in columns.items()})
    with pytest.raises(InputError, match="each track must open with start_id 0"):
        read_steps(tmp_path / "log.csv", shipped.geometry)


def test_train_takes_the_csvs_of_acts(acts_files, tmp_path):
    folder = acts_files / "samples/telescope"
    data, geometry = folder / "event000000000-hits.csv", f"--geometry={folder / 'detectors.csv'}"
    assert acts_nav("train", data, geometry, f"--workdir={tmp_path}", QUICK, "--config.train.steps=20") == 0
    assert nav.load_navigator(tmp_path).ranker.graph.successors[:6, 0].tolist() == [1, 2, 3, 4, 5, -1]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("geometry_id", np.float64, "cannot hold 64-bit ids"),
        ("geometry_id", lambda ids: ids + np.uint64(1), "is not in this geometry"),
        ("offsets", lambda offsets: offsets[::-1], "offsets must be"),
        ("position_mm", lambda points: points * np.nan, "position_mm must be finite"),
        ("field/tesla", lambda tesla: tesla * 2, "the file of tracks has another"),
    ],
)
def test_evaluate_refuses_broken_tracks(tmp_path, capsys, name, change, message):
    assert acts_nav("simulate", "--tracks=5", f"--out={tmp_path / 't.h5'}") == 0
    with h5py.File(tmp_path / "t.h5", "a") as file:
        values = change(file[name][()])
        del file[name]
        file[name] = values
    assert acts_nav("evaluate", tmp_path / "t.h5") == 1
    assert message in capsys.readouterr().err


def test_help_imports_no_jax():
    script = (
        "import sys; from acts_nav_jax.cli import main; main(['navigate', '--help']); assert 'jax' not in sys.modules"
    )
    assert (
        "Example:" in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    )


@pytest.mark.parametrize(("max_gev", "mass"), [(300.0, {}), (1.0, {"m": np.full(50, 105.6583755)})])
def test_momenta_in_mev_are_refused(tmp_path, max_gev, mass):
    position, direction, qop = detectors.particles(0, 50, min_gev=max_gev / 10, max_gev=max_gev)
    assert len(nav.read_particles(write_particles(tmp_path / "gev.csv", position, direction, qop)).qop) == 50
    with pytest.raises(InputError, match="in MeV"):
        nav.read_particles(write_particles(tmp_path / "mev.csv", position, direction, qop / 1000, **mass))
