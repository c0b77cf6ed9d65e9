"""Compares photon transport with Geant4's, times both, and times MEGAlib's files.

    python -m experiments.benchmark_photons [--geant4=DIR]

DIR holds the Geant4 program `photons` and its `env.sh`, as ../shared/peers/geant4/setup.sh builds them. With it, Geant4
is run afresh at each energy and timed in the same run; without it, only its stored sites (--sites) are compared with.
"""

import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
from absl import app, flags

from experiments import peers
from experiments.geant4_photons import SLAB, ZENITH_DEG, read_geant4, simulate_like_geant4, statistics
from experiments.timing import cpu_seconds
from gammatpc_jax.io.megalib import read_megalib, write_evta, write_tra
from gammatpc_jax.sites import Ordering, Sites
from gammatpc_jax.telescope.photons import Interactions, Source, simulate_photons
from trackjax import ragged
from trackjax.report import as_text

_SITES = flags.DEFINE_string(
    "sites", str(Path(__file__).parents[2] / "shared/reference/argon/geant4_photon_sites.csv.gz"), "30,000 at 1 MeV"
)
_ENERGIES = flags.DEFINE_list("energies_keV", ["150", "400", "1000", "3000"], "of the fresh runs and the timings")
_PHOTONS = flags.DEFINE_integer("photons", 200_000, "how many in each run, ours and Geant4's", lower_bound=1000)


def _comparison(run: str, theirs: Interactions) -> list[dict[str, Any]]:
    ours, rows = statistics(simulate_like_geant4(jax.random.key(1), float(theirs.incident_keV[0]), 1_000_000)), []
    for name, (value, error) in statistics(theirs).items():
        if value:
            own, own_error = ours[name]
            difference = f"{100 * (own / value - 1):+.1f} ± {100 * np.hypot(error, own_error) / value:.1f}"
            rows.append(
                {"run": run, "statistic": name, "ours": f"{own:.4g}", "Geant4": f"{value:.4g}", "%": difference}
            )
    return rows


def _speed(energy_keV: float, count: int, theirs: float | None) -> dict[str, Any]:
    """Geant4's photons all enter the top, far from the sides, so the like-for-like start is timed as well as a beam."""
    key, source = jax.random.key(0), Source(energy_keV, ZENITH_DEG, 0.0)
    beam = count / cpu_seconds(lambda: simulate_photons(key, source, count, SLAB))
    alike = count / cpu_seconds(lambda: simulate_like_geant4(key, energy_keV, count))
    row = {"keV": f"{energy_keV:g}", "beam": f"{beam:,.0f}", "like Geant4": f"{alike:,.0f}"}
    return row | (
        {"Geant4": f"{theirs:,.0f}", "ratios": f"{beam / theirs:.0f}x, {alike / theirs:.0f}x"} if theirs else {}
    )


def _file_seconds(count: int) -> list[dict[str, Any]]:
    photons = simulate_like_geant4(jax.random.key(0), 1000.0, count)
    sites = Sites(photons.offsets, np.arange(count), photons.xyz_mm.astype(np.float64), photons.energy_keV)
    order = np.arange(len(sites.energy_keV)) - sites.offsets[ragged.owners(sites.offsets)]
    ones = np.ones(count)
    ordering = Ordering(order, photons.incident_keV, 10 * ones, ones, 0 * ones, np.ones((count, 2)))
    with tempfile.TemporaryDirectory() as folder:
        evta, tra = Path(folder) / "a.evta", Path(folder) / "a.tra"
        jobs = {
            "write .evta": lambda: write_evta(evta, sites),
            "read .evta": lambda: read_megalib(evta),
            "write .tra": lambda: write_tra(tra, sites, ordering),
            "read .tra": lambda: read_megalib(tra),
        }
        return [{"call": name, "CPU-s": f"{cpu_seconds(job, repeats=1):.1f}"} for name, job in jobs.items()]


def main(_: list[str]) -> None:
    comparisons, speeds, count = [], [], _PHOTONS.value
    if Path(_SITES.value).is_file():
        comparisons.extend(_comparison("stored, 1000 keV", read_geant4(_SITES.value, 1000.0, 30_000)))
    for energy_keV in map(float, _ENERGIES.value):
        theirs = None
        if peers.GEANT4.value:
            with tempfile.TemporaryDirectory() as folder:
                theirs = peers.geant4_photons(energy_keV, count, out := Path(folder) / "sites.csv")
                comparisons.extend(_comparison(f"fresh, {energy_keV:g} keV", read_geant4(out, energy_keV, count)))
        speeds.append(_speed(energy_keV, count, theirs))
    if comparisons:
        print(f"Ours beside Geant4's, and the difference with its statistical error\n{as_text(comparisons)}\n")
    print(f"Photons per CPU-second, {count:,} a call\n{as_text(speeds)}\n")
    print(f"MEGAlib files of 100,000 events at 1 MeV\n{as_text(_file_seconds(100_000))}")


if __name__ == "__main__":
    app.run(main)
