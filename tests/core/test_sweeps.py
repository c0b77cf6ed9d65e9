import csv
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import filelock
import numpy as np
import pytest

import acts_nav_jax.cli
import gammatpc_jax.cli
from tests.core import toy
from tests.core.processes import ROOT, run_python
from trackjax import points, sweep_report
from trackjax.config_files import ConfigFile
from trackjax.search import Range, Search, Trials

HEAD = """
import numpy as np
from tests.core.toy import get_config
from trackjax.search import Range, Search
from trackjax.sweeps import Sweep, grid
"""
TOY = "import sys; from tests.core import toy; sys.exit(toy.command.main())"


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def without_processes(monkeypatch):
    """Measures points in this process, which is ten times quicker."""
    monkeypatch.setattr(points, "_measure_apart", points._measure_here)


def declare(sweep="None", search="None"):
    functions = f"def get_sweep(variant=''): return {sweep}\ndef get_search(variant=''): return {search}\n"
    Path("study.py").write_text(HEAD + functions)


def toy_main(verb, *words):
    config = [] if any(word.startswith("--config=") for word in words) else ["--config=study.py"]
    return toy.command.main([verb, *config, "--workdir=out", *words])


def column(name, folder="out"):
    return [row[name] for row in csv.DictReader(Path(folder, "results.csv").read_text().splitlines())]


def starts(folder="out"):
    return [len(Path(folder, point, "starts").read_text()) for point in column("folder", folder)]


def test_points_run_once_each_with_the_variant_and_the_overrides(without_processes, capsys):
    declare("Sweep(grid({'bowl.x': np.linspace(1, 2, 2), 'bowl.y': [0, 2] if variant == 'raised' else [9]}))")
    words = ["--config=study.py:raised", "--config.seed=4"]
    assert toy_main("sweep", *words, "--index=2") == 0
    assert column("status") == ["waiting", "waiting", "finished", "waiting"]
    capsys.readouterr()
    assert toy_main("sweep", *words, "--list") == 0
    assert capsys.readouterr().out.splitlines()[1:3] == [
        "1 waiting bowl.x=1.0 bowl.y=2",
        "2 finished bowl.x=2.0 bowl.y=0",
    ]
    assert toy_main("sweep", *words) == 0
    assert column("height") == ["18.0", "14.0", "15.0", "11.0"] and starts() == [1, 1, 1, 1]
    assert {points.read_record(Path("out", folder))["config"]["seed"] for folder in column("folder")} == {4}
    page = Path("out/report.html").read_text()
    assert "Against bowl.x" in page and "Against bowl.y" in page and page.count("<img") == 2


def test_an_edited_sweep_keeps_its_points_and_other_settings_are_refused(without_processes, capsys):
    declare("Sweep([{'bowl.x': 1.0}])")
    assert toy_main("sweep") == 0
    declare("Sweep([{'bowl.x': 2.0}, {'bowl.x': 1.0}, {'bowl.x': 2.0}])", "Search({'bowl.x': [1.0]}, 'height')")
    assert toy_main("sweep", "--config.bowl.y=1") == 1
    assert "bowl.y (0 then, 1 now)" in capsys.readouterr().err and column("height") == ["8.0"]
    assert toy_main("search") == 1
    assert "not from trials there" in capsys.readouterr().err
    assert toy_main("sweep") == 0
    assert column("height") == ["5.0", "8.0"] and starts() == [1, 1]
    assert toy_main("sweep", "--config.evaluation.tracks=2") == 0
    assert starts() == [2, 2]


def test_a_refusal_or_a_crash_stops_only_its_point_and_text_stays_text(capfd):
    declare("Sweep(grid({'fault': ['=<b>$\\\\no$', 'crash', '']}))")
    assert toy_main("sweep") == 1
    assert "tries them again: 0, 1" in capfd.readouterr().err
    assert column("status") == ["failed", "failed", "finished"]
    assert column("error")[0] == "'=<b>$\\no$" and "SIGKILL" in column("error")[1]
    assert "<b>" not in Path("out/report.html").read_text()
    assert toy_main("sweep", "--index=2") == 0 and toy_main("sweep", "--index=0") == 1
    assert starts() == [2, 1, 1]


def test_a_point_can_run_several_verbs_and_choose_its_figures():
    measure = """lambda point: {
        'depth': point.run('run')['groups.0.depth'],
        'doubled': point.run('double', model=str(point.folder), workdir=point.folder / 'double')['doubled'],
        'undefined': np.float32('nan'),
    }"""
    declare(f"Sweep([{{'bowl.shape': (2, 3)}}], measure={measure})")
    assert toy_main("sweep") == 0
    assert [column(name)[0] for name in ("bowl.shape", "depth", "doubled", "undefined")] == [
        "(2, 3)",
        "-13.0",
        "26.0",
        "NaN",
    ]


def test_a_point_that_another_process_holds_is_left_to_it(without_processes):
    declare("Sweep(grid({'bowl.y': [1, 2]}))")
    toy_main("sweep", "--index=0")
    held = Path("out", column("folder")[1])
    with filelock.FileLock(held / ".point.lock"):
        assert toy_main("sweep") == 0
    assert column("status") == ["finished", "waiting"] and not (held / "starts").exists()


@pytest.mark.parametrize(
    ("declared", "words", "message"),
    [
        ("Sweep([{'bowl.z': 1}])", "sweep", "no such setting: bowl.z"),
        ("Sweep([{'bowl.x.z': 1}])", "sweep", "bowl.x.z"),
        ("Sweep([{'bowl.y': 0.5}])", "sweep", "bowl.y cannot be 0.5"),
        ("Sweep([{'bowl': 1}])", "sweep", "is a section"),
        ("Sweep([{'bowl.x': np.nan}])", "sweep", "finite"),
        ("Sweep({'bowl.x': [1.0]})", "sweep", "is a dict of settings"),
        ("Sweep(grid({'bowl.x': 1.0}))", "sweep", "must be a list"),
        ("Sweep([])", "sweep", "no points"),
        ("[{'bowl.y': 1}]", "sweep", "must return a trackjax.sweeps.Sweep"),
        ("1 / 0", "sweep", "ZeroDivisionError"),
        ("Sweep([{}])", "sweep --index=1", "from 0 to 0"),
        ("Sweep([{}])", f"sweep --config={toy.__file__}", "has no get_sweep"),
        ("Sweep([{'bowl.y': 1}])", "sweep --config.bowl.y=2", "--config.bowl.y sets what the points vary"),
        ("Search({'bowl.x': Range(2, 1)}, 'height')", "search", "range of bowl.x"),
        ("Search({'bowl.x': Range(0, 1, log=True)}, 'height')", "search", "range of bowl.x"),
        ("Search({'bowl.x': []}, 'height')", "search", "list of choices"),
        ("Search({'bowl.z': [1]}, 'height')", "search", "no such setting"),
        ("Search({'bowl.y': [1]}, 'height')", "search --trials=0", "at least one trial"),
    ],
)
def test_a_bad_declaration_is_refused_before_anything_is_written(capsys, declared, words, message):
    declare(declared, declared)
    assert toy_main(*words.split()) == 1
    assert message in capsys.readouterr().err and not Path("out").exists()


def test_a_misspelt_name_costs_no_result(without_processes, capsys):
    declare("Sweep([{}], plotted=['hight'])", "Search({'bowl.y': Range(0, 9)}, 'hight', trials=2)")
    assert toy_main("sweep") == 1 and toy_main("search", "--workdir=search") == 1
    assert capsys.readouterr().err.count("nearest are height") == 2
    assert column("height") == ["13.0"] and not Path("search/trials/0001").exists()
    declare(search="Search({'bowl.y': Range(0, 9)}, 'groups.0.depth', trials=2)")
    assert toy_main("search", "--workdir=search") == 0
    assert starts("search") == [1, 1]


def test_lines_join_the_points_that_differ_in_one_setting_only():
    rows = [
        {"a": a, "$b^$": b, "y": y, "y_sigma": 0.5}
        for a, b, y in [(2, "$^$", 20), (1, "$^$", 10), (1, "q", 11), (2, "q", 21), (1, "alone", 99)]
    ]
    figure = sweep_report.figure_against(rows, "a", ["y"], others=["$b^$"])
    curves = {bars.get_label(): bars.lines[0].get_xydata().tolist() for bars in figure.axes[0].containers}
    assert curves == {"$b^$ = $^$": [[1, 10], [2, 20]], "$b^$ = q": [[1, 11], [2, 21]]}
    assert figure.axes[0].containers[0].lines[2][0].get_segments()[0].tolist() == [[1, 9.5], [1, 10.5]]
    for drawn in (figure, sweep_report.figure_against(rows, "$b^$", ["y"], others=["a"])):
        drawn.savefig("figure.png")  # As mathematics, these names would not parse.


@pytest.mark.parametrize(("objective", "sign"), [("'height'", 1), ("'groups.0.depth', maximize=True", -1)])
def test_a_search_closes_in_on_the_optimum_and_away_from_failures(without_processes, objective, sign):
    space = "{'bowl.x': Range(-10, 10), 'bowl.y': Range(1, 3), 'fault': ['', 'no'], 'bowl.shape': [(1, 2), (3, 4)]}"
    declare(search=f"Search({space}, {objective}, trials=40)")
    assert toy_main("search") == 0
    best, heights = (
        json.loads(Path("out/best.json").read_text()),
        np.nan_to_num(np.array(column("height"), float), nan=np.inf),
    )
    assert sign * best["value"] == min(heights) < 1
    # Random trials fail half of the time, and the others have a median height of 25.
    assert np.median(heights[20:]) < 10


def test_a_killed_search_resumes_its_trial_and_ends_as_an_unbroken_one(without_processes, tmp_path):
    declare(search="Search({'bowl.x': Range(-10, 10)}, 'height', trials=5, random_trials=2)")
    assert toy_main("search", "--workdir=unbroken") == 0
    assert toy_main("search", "--trials=1") == 0
    Path("out/trials/0002").mkdir()
    Path("out/trials/0002/kill_the_command").touch()
    # This returns only once the trial's process has gone too, since it holds the pipe.
    run_python(TOY, "search", f"--config={tmp_path}/study.py", f"--workdir={tmp_path}/out", status=-signal.SIGKILL)
    assert toy_main("search") == 0
    assert Path("out/results.csv").read_text() == Path("unbroken/results.csv").read_text()
    assert starts() == [1, 1, 2, 1, 1]


def test_a_search_in_which_all_fails_says_so(without_processes, capsys):
    declare(search="Search({'fault': ['no']}, 'height', trials=2)")
    assert toy_main("search") == 1
    assert "no trial gave a value" in capsys.readouterr().err and column("error") == ["no", "no"]


def test_a_range_is_whole_for_an_int_only(tmp_path):
    search = Search({"bowl.x": Range(1, 100), "bowl.y": Range(1, 100)}, "height")
    changes = Trials(toy.command, toy.get_config(), search, tmp_path).get(0).changes
    assert isinstance(changes["bowl.y"], int) and changes["bowl.x"] % 1


@pytest.mark.parametrize("product", [gammatpc_jax.cli, acts_nav_jax.cli], ids=["gammatpc", "acts-nav"])
def test_the_starter_is_valid_and_never_overwrites(product, capsys, tmp_path):
    assert product.main(["config"]) == 0
    assert product.main(["sweep", "--config=study.py", "--list"]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 1 + 3
    starter = ConfigFile("study.py:smoke")
    config = starter.declared("get_config", type(toy.get_config()))
    assert Trials(product.command, config, starter.declared("get_search", Search), tmp_path).get(0).config != config
    Path("study.py").write_text("mine")
    assert product.main(["config"]) == 1 and Path("study.py").read_text() == "mine"


@pytest.mark.parametrize(
    ("product", "name", "setting"),
    [
        (gammatpc_jax.cli, "gammatpc_sweeps.py:evidential", "model.evidential_coefficient"),
        (gammatpc_jax.cli, "gammatpc_design_sweep.py", "detector.pitch_mm"),
        (gammatpc_jax.cli, "gammatpc_sweeps.py:ensemble,smoke", "model.members"),
        (acts_nav_jax.cli, "acts_nav_sweeps.py:embedding", "embedding.size"),
        (acts_nav_jax.cli, "acts_nav_sweeps.py:split,smoke", "model.vertex_split"),
    ],
)
def test_the_shipped_sweeps_vary_real_settings(product, name, setting, capsys):
    assert product.main(["sweep", f"--config={ROOT / 'configs' / name}", "--list"]) == 0
    assert capsys.readouterr().out.count(f" {setting}=") >= 5


def test_help_imports_no_heavy_library():
    run_python("""
import sys, acts_nav_jax.cli, gammatpc_jax.cli
for product in (acts_nav_jax.cli, gammatpc_jax.cli):
    assert [product.main([verb, "--help"]) for verb in ("config", "sweep", "search")] == [0, 0, 0]
assert not {"jax", "optuna", "matplotlib"} & set(sys.modules)
""")


def test_the_jobs_of_a_slurm_array_each_run_their_point_and_gather_all(tmp_path):
    declare("Sweep(grid({'bowl.y': [0, 1, 2]}))")
    sweep = [sys.executable, "-c", TOY, "sweep", f"--config={tmp_path}/study.py", f"--workdir={tmp_path}/out"]
    jobs = [
        subprocess.Popen(
            ["bash", "docs/sweep.sbatch", *sweep], cwd=ROOT, env=os.environ | {"SLURM_ARRAY_TASK_ID": task}
        )
        for task in "02"
    ]
    assert [job.wait() for job in jobs] == [0, 0]
    assert column("height") == ["13.0", "NaN", "9.0"]
