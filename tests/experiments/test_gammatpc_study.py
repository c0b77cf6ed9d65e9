import json
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy import stats

from configs import gammatpc_study
from experiments.gammatpc_study import data, figures
from gammatpc_jax import Detector
from gammatpc_jax.reconstruction.cnn import PaperCNN
from gammatpc_jax.reconstruction.examples import examples_of


def test_the_launcher_writes_every_figure_and_trains_nothing_twice(tmp_path):
    command = [sys.executable, "-m", "experiments.gammatpc_study", "--config=configs/gammatpc_study.py:smoke"]

    def launch(*flags):
        words = [*command, f"--workdir={tmp_path}", "--geant4=none", *flags]
        return subprocess.run(
            words, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, text=True, check=True
        ).stdout

    assert "Training sparse_deterministic" in launch("--only=sparse_deterministic")
    assert "Training sparse_deterministic" not in launch()
    page = (tmp_path / "report.html").read_text()
    assert page.count("<img") == 12 and "Table 1" in page
    methods = json.loads((tmp_path / "metrics.json").read_text())["methods"]
    assert [both["raw"]["overall"]["events"] for both in methods.values()] == [60, 60]
    assert all(both["conformal"]["overall"]["interval95_coverage"] > 0.88 for both in methods.values())


def test_the_paper_preset_has_the_papers_splits_and_budgets():
    config = gammatpc_study.get_config("paper")
    events = data.Voxels(np.zeros(26_473, int), np.zeros((0, 3)), np.zeros(0), np.arange(26_472))
    for name, sizes, epochs in (
        ("deterministic", [22_025, 2447, 2000], 200),
        ("tuned_evidential", [22_637, 1835, 2000], 1500),
    ):
        run = config.runs[f"cnn_{name}"]
        parts = data.split(config, events, run.test_fraction)
        assert list(map(len, parts)) == sizes and run.epochs == epochs
        assert len(np.unique(np.concatenate([part.event for part in parts]))) == 26_472


def test_every_drift_has_the_same_tracks_in_images_full_of_noise():
    near, far = (data.whole_images(jax.random.key(0), np.full(200, 50), drift_mm, Detector()) for drift_mm in (10, 50))
    np.testing.assert_array_equal(near.truth.direction, far.truth.direction)
    values = examples_of(far, Detector(), PaperCNN()).views.content.value
    faint = ((values > 0) & (1000 * values**2 < 125)).sum() / 200
    assert faint == pytest.approx(30**3 * stats.norm.sf(3), rel=0.2)


def test_the_systematic_error_bar_follows_the_inverse_gamma():
    count, prior = 4000, stats.invgamma(8, scale=0.3)
    sigma_mm = np.sqrt(prior.rvs((count, 3), random_state=0))
    off_mm = np.random.default_rng(0).normal(0, 0.2, (count, 3))
    rms_mm, error_mm = figures.rms_with_systematic_mm(figures.Events(np.ones(count), off_mm, sigma_mm, np.ones(count)))
    assert rms_mm == pytest.approx(0.2 * np.sqrt(3), rel=0.02)
    assert error_mm == pytest.approx(np.sqrt(3 / count) * prior.std() / (2 * rms_mm), rel=0.05)
