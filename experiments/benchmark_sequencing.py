"""Scores and times the ordering of photons' sites, by source energy and by number of sites.

    python -m experiments.benchmark_sequencing [--geant4=DIR | --sites=FILE] [--beam_width=64]

The photons come from our transport; or from the Geant4 program `photons` in DIR, beside its `env.sh`, as
../shared/peers/geant4/setup.sh builds them; or from a FILE that it wrote. Their sites get the default errors. An event
is right if its first two sites are, and a rejected one is wrong.
"""

import dataclasses
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from absl import app, flags

from experiments import peers
from experiments.geant4_photons import read_geant4
from gammatpc_jax.events import concatenate
from gammatpc_jax.sites import DEFAULT_SIGMA_MM, Sites, default_sigma_keV
from gammatpc_jax.telescope.photons import Interactions, Source, simulate_photons
from gammatpc_jax.telescope.sequencing import sequence
from trackjax import commands, ragged
from trackjax.report import as_text

_SITES = flags.DEFINE_string("sites", None, "a table that the Geant4 peer wrote, for the first of --energy_keV")
_ENERGIES = flags.DEFINE_list("energy_keV", ["200", "300", "400", "511", "662", "1000", "2000", "3000"], "sources")
_PHOTONS = flags.DEFINE_integer("photons", 10_000, "how many from each source")
_BEAM_WIDTH = flags.DEFINE_integer("beam_width", 4, "as in `sequence`")
_WALL_MM = flags.DEFINE_float("wall_mm", 300.0, "as in `sequence`; inf tells it that no photon escapes")
_CONTAINED_ONLY = flags.DEFINE_bool("contained_only", False, "leaves out the photons that escape, to save time")

_ZENITHS_DEG = (64, 15, 40, 75)
_SITE_GROUPS = ((2, 2), (3, 3), (4, 5), (6, 8), (9, 15), (16, 10_000))
_PROBABILITY_EDGES = (0, 0.3, 0.6, 0.9, 0.99, 1)


class _Outcomes(NamedTuple):
    """All arrays are `[events]`."""

    sites: np.ndarray
    contained: np.ndarray
    right: np.ndarray
    probability: np.ndarray
    escape_probability: np.ndarray
    energy_error: np.ndarray  # As a share of the source's.
    right_by_classic: np.ndarray


def _photons(energy_keV: float, zenith_deg: float) -> Interactions:
    seed, count = round(energy_keV), _PHOTONS.value
    if _SITES.value:
        return read_geant4(_SITES.value, energy_keV)
    if not peers.GEANT4.value:
        return simulate_photons(jax.random.key(seed), Source(energy_keV, zenith_deg, 25.0), count)
    with tempfile.TemporaryDirectory() as folder:
        peers.geant4_photons(
            energy_keV, count, out := Path(folder, "sites.csv"), angles_deg=(zenith_deg, 25), seed=seed
        )
        return read_geant4(out, energy_keV)


def _true_sites(energy_keV: float, zenith_deg: float) -> Sites:
    """Returns each photon's sites in their true order."""
    photons = _photons(energy_keV, zenith_deg)
    return Sites(photons.offsets, np.arange(len(photons)), photons.xyz_mm, photons.energy_keV)


def _measured(sites: Sites) -> Sites:
    rng = np.random.default_rng(0)
    xyz_mm, energy_keV = rng.normal(sites.xyz_mm, DEFAULT_SIGMA_MM), sites.energy_keV
    return dataclasses.replace(sites, xyz_mm=xyz_mm, energy_keV=rng.normal(energy_keV, default_sigma_keV(energy_keV)))


def _outcomes(sites: Sites, source_keV: float, *, contained: bool) -> tuple[_Outcomes, float, float]:
    """Returns the events per CPU-second of both methods too."""
    options: dict[str, Any] = {"beam_width": _BEAM_WIDTH.value, "wall_mm": _WALL_MM.value}
    counts, first, orderings, rates = np.diff(sites.offsets), sites.offsets[:-1], [], []
    for method in ("likelihood", "classic"):
        sequence(sites.select(np.unique(counts, return_index=True)[1]), method=method, **options)  # Compiles.
        start_s = time.process_time()
        orderings.append(sequence(sites, method=method, **options))
        rates.append(len(sites) / (time.process_time() - start_s))
    right, by_classic = ((each.order[first] == 0) & (each.order[first + 1] == 1) for each in orderings)
    found, is_contained = orderings[0], np.full(len(sites), contained)
    figures = found.probability, found.escape_probability, found.energy_keV / source_keV - 1
    return _Outcomes(counts, is_contained, right, *figures, by_classic), rates[0], rates[1]


def _percent(values: np.ndarray) -> str:
    return f"{100 * values.mean():.1f}" if len(values) else "-"


def _score_source(source_keV: float, zenith_deg: float) -> tuple[dict[str, Any], _Outcomes]:
    truth = _true_sites(source_keV, zenith_deg)
    sites, counts = _measured(truth), np.diff(truth.offsets)
    contained = np.abs(ragged.sum_rows(truth.offsets, truth.energy_keV) - source_keV) < 0.5
    held, rate, classic_rate = _outcomes(
        sites.select(np.flatnonzero(contained & (counts >= 3))), source_keV, contained=True
    )
    error = held.right.std() / np.sqrt(len(held.right))
    row = {
        "keV": f"{source_keV:g}",
        "contained": len(held.right),
        "right %": f"{_percent(held.right)} ± {100 * error:.1f}",
        "expected %": _percent(held.probability),
        "per CPU-s": f"{rate:,.0f}",
        "classic %": _percent(held.right_by_classic),
        "classic per CPU-s": f"{classic_rate:,.0f}",
        "called escaped %": _percent(held.escape_probability > 0.5),
    }
    if _CONTAINED_ONLY.value:
        return row, held
    pairs, *_ = _outcomes(sites.select(np.flatnonzero(contained & (counts == 2))), source_keV, contained=True)
    left, *_ = _outcomes(sites.select(np.flatnonzero(~contained & (counts >= 2))), source_keV, contained=False)
    long = left.sites >= 3
    row |= {
        "escaped": long.sum(),
        "their right %": _percent(left.right[long]),
        "flagged %": _percent(left.escape_probability[long] > 0.5),
        "energy within 5%": _percent(np.abs(left.energy_error[long]) < 0.05),
    }
    return row, concatenate([held, pairs, left])


def _rows_by_count(outcomes: _Outcomes) -> list[dict[str, Any]]:
    rows = []
    for least, most in _SITE_GROUPS:
        alike = (outcomes.sites >= least) & (outcomes.sites <= most)
        held, left = alike & outcomes.contained, alike & ~outcomes.contained
        cells = [held.sum(), _percent(outcomes.right[held]), _percent(outcomes.right_by_classic[held])]
        cells += [left.sum(), _percent(outcomes.right[left]), _percent(outcomes.escape_probability[left] > 0.5)]
        names = ("contained", "right %", "classic %", "escaped", "their right %", "flagged %")
        rows.append({"sites": f"{least}-{most}"} | dict(zip(names, cells, strict=True)))
    return rows


def _calibration_rows(outcomes: _Outcomes) -> list[dict[str, Any]]:
    long, rows = outcomes.sites >= 3, []
    claims = {
        "first two, 3+ sites": (outcomes.probability[long], outcomes.right[long]),
        "first two, 2 sites": (outcomes.probability[~long], outcomes.right[~long]),
        "escape, 3+ sites": (outcomes.escape_probability[long], ~outcomes.contained[long]),
    }
    for claim, (said, happened) in claims.items():
        place, row = np.digitize(said, _PROBABILITY_EDGES[1:-1]), {"claim": claim}
        for index, edge in enumerate(_PROBABILITY_EDGES[1:]):
            inside = place == index
            row[f"to {edge}"] = f"{_percent(said[inside])} / {_percent(happened[inside])} ({inside.sum()})"
        rows.append(row)
    return rows


def main(_: list[str]) -> None:
    commands.enable_compilation_cache()
    energies_keV = list(map(float, _ENERGIES.value))[: 1 if _SITES.value else None]
    rows, parts = zip(*map(_score_source, energies_keV, np.resize(_ZENITHS_DEG, len(energies_keV))), strict=True)
    outcomes = concatenate(parts)
    print(f"Events of three sites or more\n{as_text(list(rows))}\n")
    print(f"All sources, by number of sites\n{as_text(_rows_by_count(outcomes))}\n")
    print(f"Probability in %, as said / as happened (events)\n{as_text(_calibration_rows(outcomes))}")


if __name__ == "__main__":
    app.run(main)
