import json
import subprocess
import sys
from pathlib import Path

from configs import acts_nav_study
from experiments.acts_study.runs import Study


def test_the_launcher_scores_every_navigator_with_both_graphs(tmp_path):
    words = ["-m", "experiments.acts_study", "--config=configs/acts_nav_study.py:smoke", f"--workdir={tmp_path}"]
    subprocess.run([sys.executable, *words], cwd=Path(__file__).parents[2], check=True)
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    for name in ("graph", "score"):
        own = metrics["ranking"][name]
        assert own["training_tracks"]["missing_edge"] > 0.1 and own["all_tracks"]["missing_edge"] == 0
    fewer, more = metrics["missing_edges"][:2]
    assert fewer["steps"] > more["steps"]
    assert (tmp_path / "report.html").read_text().count("<img") == 3


def test_the_paper_preset_has_table_1(tmp_path):
    study = Study(acts_nav_study.get_config("paper"), tmp_path)
    models = [study.settings(study.config.runs[name]).model for name in ("target", "score")]
    assert [(model.layers, model.units, model.embedding, model.vertex_split) for model in models] == [
        (3, 500, "pretrained", (40, 1, 1)),
        (4, 750, "centres", (400, 1, 16)),
    ]
    assert (study.config.study.tracks, study.config.embedding.size) == (500_000, 10)
