"""Times every method of navigation beside ACTS, and counts what each misses against the trial-and-error oracle.

    python -m experiments.benchmark_navigation [--solenoid_model=DIR]

ACTS is timed in the same run by ../shared/peers/acts/acts_bench.py, or by --acts_bench, and its fastest set-up counts.
The learned methods run in the solenoid only with a model trained there (configs/acts_nav_generic.py:solenoid).
"""

import functools
from typing import Any

import numpy as np
from absl import app, flags

import acts_nav_jax
from acts_nav_jax.config import get_config
from acts_nav_jax.navigators.evaluation import crossing_metrics
from acts_nav_jax.propagation.gun import shoot
from experiments import peers
from experiments.timing import cpu_seconds
from trackjax.report import as_text

_SOLENOID_MODEL = flags.DEFINE_string("solenoid_model", None, "a model's folder")
_TRACKS = flags.DEFINE_integer("tracks", 10_000, "how many are timed", lower_bound=1000)
_ORACLE_TRACKS = flags.DEFINE_integer("oracle_tracks", 1000, "how many of them the oracle follows", lower_bound=1)
_SEED = flags.DEFINE_integer("seed", 2718, "of the tracks")


def _samples() -> dict[str, acts_nav_jax.Particles]:
    changes: dict[str, dict[str, Any]] = {
        "paper": {},
        "pT under 1 GeV": {"max_pt_gev": 1.0},
        "10 cm off axis": {"vertex_mm": (60.0, 80.0, 0.0)},
    }
    samples = {}
    for number, (name, change) in enumerate(changes.items()):
        gun = get_config().particles
        gun.update(change)
        samples[name] = shoot(np.random.default_rng([_SEED.value, number]), _TRACKS.value, gun)
    return samples


def _rows(
    navigator: acts_nav_jax.Navigator, sample: str, particles: acts_nav_jax.Particles, acts_rate: float | None
) -> list[dict[str, Any]]:
    checked = particles.take(slice(_ORACLE_TRACKS.value))
    truth, rows = navigator.navigate(*checked, method="oracle"), []
    for method in ("exact", "learned", "neighbours") if navigator.ranker else ("exact",):
        navigate = functools.partial(navigator.navigate, method=method)
        rate = len(particles.qop) / cpu_seconds(functools.partial(navigate, *particles))
        scores = crossing_metrics(truth, navigate(*checked))
        rows.append(
            {
                "sample": sample,
                "method": method,
                "tracks per CPU-s": f"{rate:,.0f}",
                "over ACTS": f"{rate / acts_rate:.1f}x" if acts_rate else "-",
                "found by the exact search": f"{scores['searched']:.2%}",
                "oracle's crossings": f"{scores['crossings']:,}",
                "missed": scores["missed"],
                "extra": scores["extra"],
            }
        )
    return rows


def main(_: list[str]) -> None:
    navigators = {
        "const": acts_nav_jax.load_navigator(),
        "solenoid": acts_nav_jax.load_navigator(_SOLENOID_MODEL.value, field=acts_nav_jax.solenoid()),
    }
    for field, navigator in navigators.items():
        acts_rate, rows = peers.acts(field, _TRACKS.value), []
        for sample, particles in _samples().items():
            # ACTS is timed on the paper's sample only.
            rows += _rows(navigator, sample, particles, acts_rate if sample == "paper" else None)
        peer = f"; ACTS' fastest set-up does {acts_rate:,.0f} tracks per CPU-second" if acts_rate else ""
        print(f"\nField: {field}{peer}\n{as_text(rows)}", flush=True)


if __name__ == "__main__":
    app.run(main)
