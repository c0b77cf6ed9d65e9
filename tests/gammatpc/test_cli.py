import csv
import json
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

from gammatpc_jax import config, load_model, read_voxels
from gammatpc_jax.cli.verbs import command

SMOKE = f"--config={config.__file__}:smoke"
HEADER = "event,x_mm,y_mm,z_mm,charge_e\n"


def gammatpc(line):
    return command.main(line.split())


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_from_tracks_to_heads_scores_and_a_picture():
    assert gammatpc("simulate --energy_keV=300,1000 --tracks=50 --out=tracks.h5") == 0
    assert gammatpc("readout tracks.h5 --drift_mm=50 --out=voxels.csv --truth=truth.csv") == 0
    assert gammatpc("readout tracks.h5 --drift_mm=50 --out=voxels.h5") == 0
    assert gammatpc("predict voxels.csv --out=heads.csv") == 0
    assert gammatpc("predict voxels.h5 --out=heads.h5") == 0
    assert gammatpc("evaluate voxels.csv --truth=truth.csv --out=metrics.json") == 0
    assert gammatpc("show voxels.h5 --event=70 --out=event.png") == 0

    heads, truth = (list(csv.DictReader(Path(name).read_text().splitlines())) for name in ("heads.csv", "truth.csv"))
    assert ",".join(heads[0]) == (
        "event,head_x_mm,head_y_mm,head_z_mm,sigma_x_mm,sigma_y_mm,sigma_z_mm,radius68_mm,radius95_mm,"
        "dir_x,dir_y,dir_z,cone68_deg,cone95_deg,energy_keV,status,half_width95_x_mm,half_width95_y_mm,half_width95_z_mm"
    )
    found_mm, true_mm = (np.array([[float(row[f"head_{a}_mm"]) for a in "xyz"] for row in t]) for t in (heads, truth))
    error_mm = np.linalg.norm(found_mm - true_mm, axis=1)
    assert np.median(error_mm) < 0.3
    overall = json.loads(Path("metrics.json").read_text())["overall"]
    assert overall["mean_head_error_mm"] == pytest.approx(error_mm.mean(), abs=1e-4)
    with h5py.File("heads.h5") as file:
        np.testing.assert_allclose(file["head_mm"], found_mm, atol=1e-4)
        np.testing.assert_allclose(file["mixture/weight"][()].sum(axis=1), 1, atol=1e-5)
    assert Path("event.png").read_bytes().startswith(b"\x89PNG")


def test_run_learns_and_reports_and_its_model_knows_its_detector(capsys):
    assert gammatpc(f"run --workdir=run {SMOKE} --config.detector.noise_e=20") == 0
    losses = [float(row["loss"]) for row in csv.DictReader(Path("run/history.csv").read_text().splitlines())]
    assert losses[-1] < losses[0] - 0.5
    assert len(json.loads(Path("run/metrics.json").read_text())["groups"]) == 4
    assert Path("run/report.html").read_text().count("<img") == 7
    assert load_model("run").detector.noise_e == 20
    gammatpc("simulate --energy_keV=300 --tracks=3 --out=tracks.h5")
    gammatpc("readout tracks.h5 --out=voxels.h5")
    assert gammatpc("predict voxels.h5 --model=run --out=heads.csv") == 1
    assert "noise_e (30.0, not 20.0)" in capsys.readouterr().err


def test_no_verb_loses_a_model_its_calibration_or_a_runs_results(capsys):
    assert gammatpc(f"run --workdir=run {SMOKE}") == 0
    before = {name: Path("run", name).read_bytes() for name in ("model.h5", "metrics.json")}
    gammatpc("simulate --energy_keV=300 --tracks=30 --out=tracks.h5")
    gammatpc("readout tracks.h5 --out=voxels.h5")
    assert gammatpc(f"train --workdir=run {SMOKE} --config.calibration.events=500") == 0
    assert gammatpc(f"run --workdir=run {SMOKE} --config.calibration.events=500") == 0
    assert gammatpc("evaluate voxels.h5 --workdir=run") == 0
    assert gammatpc("evaluate voxels.h5 --model=run --out=run/model.h5") == 1
    assert gammatpc("calibrate voxels.h5 --out=run") == 1
    assert "already holds another model" in capsys.readouterr().err
    assert before == {name: Path("run", name).read_bytes() for name in before}
    assert gammatpc("calibrate voxels.h5 --out=copy") == gammatpc("calibrate voxels.h5 --out=copy") == 0
    assert gammatpc(f"train --workdir=copy {SMOKE}") == 1
    assert "not from a run there" in capsys.readouterr().err
    assert gammatpc(f"run --workdir=new {SMOKE} --config.calibration.events=30") == 1
    assert not Path("new").exists()


def test_a_run_on_a_users_tracks_scores_only_those_held_out(capsys):
    gammatpc("simulate --energy_keV=400 --tracks=200 --out=own.h5")
    assert gammatpc(f"run --workdir=run --tracks=own.h5 {SMOKE}") == 0
    groups = json.loads(Path("run/metrics.json").read_text())["groups"]
    assert [(group["energy_keV"], group["events"]) for group in groups] == [(400, 20), (400, 20)]
    assert load_model("run").energy_range_keV == (400, 400)
    assert gammatpc(f"train --workdir=run --tracks=own.h5 {SMOKE}") == 1  # All 200 tracks are not the same data.
    assert "tracks_sha256" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("event,x_mm,y_mm,z_mm\n0,0,0,50\n", "missing column charge_e"),
        (HEADER, "no rows"),
        (HEADER + "0,0,nan,50,900\n", "line 2: y_mm is 'nan'"),
        (HEADER + "a,0,0,50,900\nb,0,0,50,0\n", "event b has no charge"),
        (HEADER + "a,0,0,50,900\na,0,0,50,800\n", "two rows for the voxel"),
        (HEADER + "a,0,0,5,900\na,0.05,0,5,800\n", "check the pitch and the units"),
    ],
)
def test_bad_voxels_name_their_cause_and_leave_no_output(capsys, content, message):
    Path("voxels.csv").write_text(content)
    assert gammatpc("predict voxels.csv --out=heads.csv") == 1
    assert message in capsys.readouterr().err
    assert [path.name for path in Path().iterdir()] == ["voxels.csv"]


def test_an_input_is_never_overwritten_and_outputs_appear_together():
    gammatpc("simulate --energy_keV=300 --tracks=3 --out=tracks.h5")
    before = Path("tracks.h5").read_bytes()
    assert gammatpc("readout tracks.h5 --out=tracks.h5") == 1
    assert gammatpc("readout tracks.h5 --out=tracks.h5/voxels.csv --truth=truth.csv") == 1
    assert [(path.name, path.read_bytes()) for path in Path().iterdir()] == [("tracks.h5", before)]


def test_help_imports_no_jax():
    script = "import sys; from gammatpc_jax.cli import main; main(['predict', '--help']); print('jax' in sys.modules)"
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "--out" in output and output.endswith("False\n")


def test_calibrate_writes_a_copy_whose_regions_allow_for_an_error_that_it_never_saw(capsys):
    gammatpc("simulate --energy_keV=500 --tracks=400 --out=tracks.h5")
    gammatpc("readout tracks.h5 --out=voxels.csv")
    gammatpc("readout tracks.h5 --out=other.csv --truth=truth.csv --seed=1")  # Moves each head by up to a voxel.
    one_bin = "--config.calibration.energy_bins=1"
    assert gammatpc(f"calibrate voxels.csv --truth=truth.csv --out=copy {one_bin}") == 0
    for model, out in (("", "before.json"), ("--model=copy", "after.json")):
        assert gammatpc(f"evaluate voxels.csv --truth=truth.csv --out={out} {model}") == 0
    before, after = (json.loads(Path(f"{name}.json").read_text())["overall"] for name in ("before", "after"))
    assert before["radius95_coverage"] < 0.93
    assert after["radius95_coverage"] == pytest.approx(381 / 400, abs=0.003)

    gammatpc("simulate --energy_keV=1000 --tracks=10 --out=few.h5")
    gammatpc("readout few.h5 --out=few_voxels.h5")
    assert set(load_model("copy").predict(read_voxels("few_voxels.h5")).status) <= {
        "energy_out_of_range",
        "several_tracks",
    }
    assert gammatpc("calibrate few_voxels.h5 --out=few") == 1
    assert "cannot bound" in capsys.readouterr().err
    assert not Path("few").exists()
