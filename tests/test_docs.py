"""Runs the manual's examples. Blocks marked `console` take minutes, and are left out."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from gammatpc_jax.reconstruction.networks import make_predictor

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(language):
    return [
        pytest.param(page.stem, code, id=page.stem)
        for page in PAGES
        for code in re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    ]


OUTCOMES = {
    "clusters": lambda names: len(names["get_sweep"]().points) == 6 and names["get_search"]().trials == 30,
    "electrons": lambda names: names["scores"]["median_head_error_mm"] < 0.3,
    "electron-models": lambda names: isinstance(make_predictor(names["config"]).network.head, names["RobustHead"]),
    "navigation": lambda names: len(names["hits"].geometry_id) > 8,
    "sequencing": lambda names: names["ordering"].order.tolist() == [2, 0, 3, 1],
    "telescope": lambda names: abs(names["peaks"][0].zenith_deg - 30) < 1,
    "training": lambda names: names["get_config"]("quick").train.steps == 200,
}


@pytest.mark.parametrize(("page", "code"), examples("python"))
def test_python_examples_do_what_they_say(page, code):
    names = {"__name__": __name__}
    exec(code, names)
    assert OUTCOMES[page](names)


@pytest.mark.parametrize(("page", "code"), examples("sh"))
def test_shell_examples_write_what_they_name(page, code, tmp_path):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(["sh", "-ec", code], cwd=tmp_path, env=os.environ | {"PATH": path}, check=True)
    outputs = re.findall(r"--(?:out|report)=(\S+)", code)
    assert outputs and all((tmp_path / name).stat().st_size for name in outputs)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
