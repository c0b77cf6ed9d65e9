"""Times transport, readout and prediction in tracks per CPU-second, beside their baselines.

    python -m experiments.benchmark_electrons [--geant4=DIR]

DIR holds the Geant4 program `electrons` and its `env.sh`, as ../shared/peers/geant4/setup.sh builds them. With it,
Geant4 is timed in the same run; without it, its figure from one AMD EPYC core is quoted. If Geant4's track shapes are
at hand (--shapes), ours are compared with them first.
"""

import json
from pathlib import Path
from typing import Any

import jax
import numpy as np
from absl import app, flags

import gammatpc_jax
from experiments import peers
from experiments.timing import cpu_seconds
from gammatpc_jax.transport.shapes import shape_statistics
from trackjax.report import as_text

_SHAPES = flags.DEFINE_string(
    "shapes", str(Path(__file__).parents[2] / "shared/reference/argon/geant4_summary.json"), "Geant4's track shapes"
)
_TRACKS = flags.DEFINE_list("tracks", ["1000", "50000"], "how many tracks in one call")

_ENERGY_KEV, _DRIFT_MM = 1000, 50.0
_GEANT4_QUOTED_PER_CPU_S = 1975
_GAMPY_QUOTED_PER_CPU_S = 68  # Its fastest setting; with its default packet splitting, 11.


def _shape_rows(path: Path) -> list[dict[str, Any]]:
    rows: dict[str, dict[str, Any]] = {}
    for energy, theirs in json.loads(path.read_bytes())["energies_keV"].items():
        tracks = gammatpc_jax.simulate_tracks(jax.random.key(1), np.full(100_000, float(energy)))
        for name, ours in shape_statistics(tracks).items():
            if name in theirs:
                value, error = theirs[name]
                cell = f"{100 * (ours / value - 1):+.1f} ± {100 * error / value:.1f}"
                rows.setdefault(name, {"statistic": name})[f"{energy} keV"] = cell
    return list(rows.values())


def _rows(count: int, geant4: tuple[str, float]) -> list[dict[str, Any]]:
    key, energy_keV, model = jax.random.key(0), np.full(count, _ENERGY_KEV), gammatpc_jax.load_model()
    tracks = gammatpc_jax.simulate_tracks(key, energy_keV)
    voxels = gammatpc_jax.read_out(key, tracks, _DRIFT_MM)
    jobs = {
        "simulate_tracks": (lambda: gammatpc_jax.simulate_tracks(key, energy_keV), geant4),
        "read_out": (lambda: gammatpc_jax.read_out(key, tracks, _DRIFT_MM), ("Gampy, quoted", _GAMPY_QUOTED_PER_CPU_S)),
        "predict": (lambda: model.predict(voxels), ("-", 0.0)),
    }
    rows = []
    for call, (job, (baseline, theirs)) in jobs.items():
        ours = count / cpu_seconds(job, repeats=3)
        versus = (f"{theirs:,.0f}", f"{ours / theirs:.0f}x") if theirs else ("-", "-")
        cells = (call, f"{count:,}", f"{ours:,.0f}", baseline, *versus)
        rows.append(dict(zip(("call", "tracks", "per CPU-s", "baseline", "its rate", "ratio"), cells, strict=True)))
    return rows


def main(_: list[str]) -> None:
    if Path(_SHAPES.value).is_file():
        print(f"Ours over Geant4's, in %, with its error\n{as_text(_shape_rows(Path(_SHAPES.value)))}\n")
    timed = peers.geant4_electrons(_ENERGY_KEV)
    geant4 = ("Geant4, this run", timed) if timed else ("Geant4, quoted", _GEANT4_QUOTED_PER_CPU_S)
    print(f"{_ENERGY_KEV} keV electrons, read out after {_DRIFT_MM:g} mm of drift")
    print(as_text([row for count in _TRACKS.value for row in _rows(int(count), geant4)]))


if __name__ == "__main__":
    app.run(main)
