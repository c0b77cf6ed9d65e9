"""Runs the programs that the benchmarks compare with. Each reports its own items per CPU-second, without start-up."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from absl import flags

GEANT4 = flags.DEFINE_string("geant4", None, "the folder that ../shared/peers/geant4/setup.sh built")
ACTS_BENCH = flags.DEFINE_string(
    "acts_bench", str(Path(__file__).parents[2] / "shared/peers/acts/acts_bench.py"), "the script that times ACTS"
)

_ACTS_SET_UPS = ("gen1:Eigen", "gen1:Sympy", "gen3:Eigen", "gen3:Sympy")
_ACTS_HELIX_SET_UPS = ("gen1:Helix", "gen3:Helix")


def _geant4(program: str, *arguments: Any) -> float | None:
    if not GEANT4.value:
        return None
    command = [
        "sh",
        "-c",
        f'. "$0/env.sh" && "$0/{program}" "$@"',
        str(Path(GEANT4.value).resolve()),
        *map(str, arguments),
    ]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    line = next(line for line in output.splitlines() if line.startswith("RATE"))
    return float(re.findall(r"[\d.]+", line)[-1])


def geant4_electrons(energy_keV: int) -> float | None:
    """Penelope physics with 10 um steps and 1 keV thresholds: the set-up that our accuracy is judged against."""
    return _geant4("electrons", "pen", 10, 1, 7, "-", f"{energy_keV}:3000")


def geant4_photons(
    energy_keV: float,
    count: int,
    out: Path | str = "/dev/null",
    *,
    angles_deg: tuple[float, float] = (64, 0),
    seed: int = 7,
) -> float | None:
    """From a source at this zenith and azimuth; the sites go to `out`."""
    return _geant4("photons", energy_keV, *angles_deg, count, seed, out)


def acts(field: str, tracks: int) -> float | None:
    """The fastest of ACTS' set-ups on the paper's tracks, in the field `const` or `solenoid`."""
    script = Path(ACTS_BENCH.value).resolve()
    if not script.is_file():
        print(f"ACTS is not timed: there is no {script}")
        return None
    set_ups = _ACTS_SET_UPS + (_ACTS_HELIX_SET_UPS if field == "const" else ())
    command = [sys.executable, "-B", str(script), str(tracks), *(f"{set_up}:{field}" for set_up in set_ups)]
    with tempfile.TemporaryDirectory() as scratch:  # ACTS leaves files where it runs.
        output = subprocess.run(command, cwd=scratch, stdout=subprocess.PIPE, text=True, check=True).stdout
    return max(map(float, re.findall(r"(\d+) tracks/s", output)))
