"""The study of arXiv:2108.03068 on the generic detector. docs/navigation-study.md has the results.

    python -m experiments.acts_study --config=configs/acts_nav_study.py:VARIANT --workdir=runs/acts_study

    paper  the paper's networks, optimiser and batches for 100 epochs each, for an accelerator
    cpu    the same tracks and networks, with a few epochs of a faster optimiser: about a CPU-hour
    smoke  seconds, for tests

Each entry of `runs` changes the settings of `acts-nav`. To compare an idea on equal terms, add one.
"""

from typing import Any

from ml_collections import ConfigDict

from acts_nav_jax import config as defaults
from trackjax.errors import InputError

_STEPS_PER_TRACK = 12.55
# The paper's claims about embeddings and splits. Each is tried against "as in the paper" with the same budget.
_CHANGES: dict[str, dict[str, dict[str, Any]]] = {
    "target": {
        "as_in_the_paper": {},
        "centres": {"embedding": "centres"},
        "unsplit": {"vertex_split": (1, 1, 1)},
        "split_400_16": {"vertex_split": (400, 1, 16)},
    },
    "score": {
        "as_in_the_paper": {},
        "pretrained": {"embedding": "pretrained"},
        "unsplit": {"vertex_split": (1, 1, 1)},
        "split_40_1": {"vertex_split": (40, 1, 1)},
    },
}


def _run(kind: str, steps: int, batch_size: int, learning_rate: float, optimizer: str, **model: Any) -> dict[str, Any]:
    train = {"steps": steps, "batch_size": batch_size, "learning_rate": learning_rate, "optimizer": optimizer}
    return {"model": {"kind": kind} | model, "train": train}


def _paper_runs() -> tuple[dict[str, Any], dict[str, Any]]:
    examples = round(100 * 333_333 * _STEPS_PER_TRACK)
    runs = {
        "target": _run("target", examples // 2048, 2048, 1e-3, "adamw"),
        "score": _run("score", examples // 680, 680, 1e-3, "adamw"),
        "recurrent": _run("recurrent", examples // (256 * 32), 256, 1e-3, "adamw", units=256),
    }
    return runs, {kind: runs[kind] for kind in _CHANGES}


def _cpu_runs() -> tuple[dict[str, Any], dict[str, Any]]:
    runs = {
        "target": _run("target", 11_000, 4096, 5e-3, "muon", bfloat16=True),
        "score": _run("score", 5000, 1536, 3e-3, "muon", bfloat16=True),
        "recurrent": _run("recurrent", 10_000, 32, 5e-3, "muon"),
    }
    # For the same time, narrower networks come nearer to what they can do.
    for_claims = {
        "target": _run("target", 3000, 2048, 8e-3, "muon", units=256, bfloat16=True),
        "score": _run("score", 4000, 512, 5e-3, "muon", units=192, bfloat16=True),
    }
    return runs, for_claims


def _smoke_runs() -> tuple[dict[str, Any], dict[str, Any]]:
    kinds = ("target", "score", "recurrent")
    return {kind: _run(kind, 100, 32, 3e-3, "adamw", units=16, layers=2) for kind in kinds}, {}


def get_config(variant: str = "paper") -> ConfigDict:
    presets = {"paper": _paper_runs, "cpu": _cpu_runs, "smoke": _smoke_runs}
    if variant not in presets:
        raise InputError(f"there is no variant {variant!r}; choose {', '.join(presets)}")
    config = defaults.get_config()
    config.study = study = ConfigDict()
    study.tracks = 500_000
    study.test_fraction = 1 / 3
    study.scored_tracks = 166_667 if variant == "paper" else 10_000  # Of the test tracks.
    study.navigated_tracks = 500  # Of those, to follow with each navigator.
    study.timed_steps = 4096
    study.graph_tracks = (1000, 3000, 10_000, 30_000, 100_000, 333_333)  # For the curve of missing edges.

    main, for_claims = presets[variant]()
    runs = {"graph": {"model": {"kind": "graph"}}, **main, "ours": {"model": {"kind": "parabola"}}}
    for kind in for_claims:
        for name, change in _CHANGES[kind].items():
            runs[f"{kind}_{name}"] = for_claims[kind] | {"model": for_claims[kind]["model"] | change}
    config.runs = ConfigDict(runs)

    if variant == "paper":
        config.embedding.train.update(steps=300_000, learning_rate=1e-3, log_every_steps=1000)  # 20,000 epochs.
        config.train.update(warmup_fraction=0.0, decay_fraction=0.0, log_every_steps=1000)
    elif variant == "smoke":
        study.update(tracks=3000, scored_tracks=100, navigated_tracks=20, timed_steps=256, graph_tracks=(500, 2000))
        config.embedding.train.update(steps=20, batch_size=1024)
        config.runs.ours.update(model={"slots": 4}, train={"steps": 20, "batch_size": 64})
    return config
