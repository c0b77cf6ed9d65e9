"""Times every verb and public call, cold and warm, at three sizes, with peak memory, beside the peers.

    python -m experiments.benchmark [--geant4=DIR] [--only=REGEX] [--items=1,1000,100000] [--out=times.csv]

Each job has processes of its own. A verb is cold with no compiled kernels on disk, and warm with them; its time is the
whole process. A call is cold the first time in a process, with no kernels on disk, and warm the second time.
"""

import functools
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from absl import app, flags

from experiments import peers
from experiments.benchmark.jobs import CALLS, VERBS, Inputs, prepare, words_of
from trackjax import tables
from trackjax.report import as_text

_ITEMS = flags.DEFINE_list("items", ["1", "1000", "100000"], "the sizes")
_ONLY = flags.DEFINE_string("only", "", "a regular expression for the names of the jobs")
_OUT = flags.DEFINE_string("out", None, "also writes the table as CSV")
_CALL = flags.DEFINE_string("call", None, "internal: times one call in this process, on the inputs in this folder")

# A process's peak memory starts from its parent's, so each job's parent is this small program.
_WATCHER = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss)"""


@functools.cache
def _peer_rate(name: str | None) -> float | None:
    rates = {
        "electrons": lambda: peers.geant4_electrons(1000),
        "photons": lambda: peers.geant4_photons(1000, 100_000),
        "acts": lambda: peers.acts("const", 10_000),
    }
    return rates[name]() if name else None


def _process(words: list[str], folder: Path) -> tuple[float, float, str]:
    """Returns a process's CPU-seconds, peak megabytes and last line of output."""
    shutil.rmtree(folder / "out", ignore_errors=True)
    paths = {"JAX_COMPILATION_CACHE_DIR": str(folder / "compiled"), "PYTHONPATH": str(Path(__file__).parents[2])}
    words = [sys.executable, "-S", "-c", _WATCHER, *words]
    done = subprocess.run(words, cwd=folder, env=os.environ | paths, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{' '.join(words[4:])} failed:\n{done.stderr[-2000:]}")
    *output, usage = done.stdout.splitlines()
    cpu_s, peak_kb = map(float, usage.split())
    return cpu_s, peak_kb / 1024, output[-1] if output else ""


def _time_call(name: str, folder: Path, items: int) -> None:
    call, times_s = CALLS[name].prepare(Inputs(folder, items)), []
    for _ in range(2):
        start_s = time.process_time()
        call()
        times_s.append(time.process_time() - start_s)
    print(json.dumps(times_s))


def _row(name: str, folder: Path, items: int) -> dict[str, Any]:
    shutil.rmtree(folder / "compiled", ignore_errors=True)
    if name in VERBS:
        (cold_s, *_), (warm_s, peak_mb, _) = (_process(words_of(name, items), folder) for _ in range(2))
    else:
        words = [sys.executable, "-m", __package__, f"--call={folder}", f"--only={name}", f"--items={items}"]
        _, peak_mb, output = _process(words, folder)
        cold_s, warm_s = json.loads(output)
    theirs = _peer_rate((VERBS | CALLS)[name].peer)
    return {
        "job": name,
        "items": items,
        "cold CPU-s": float(f"{cold_s:.3g}"),
        "warm CPU-s": float(f"{warm_s:.3g}"),
        "peak MB": round(peak_mb),
        "warm over the peer": f"{items / warm_s / theirs:.2g}x" if theirs else "-",
    }


def main(_: list[str]) -> None:
    sizes = list(map(int, _ITEMS.value))
    if _CALL.value:
        return _time_call(_ONLY.value, Path(_CALL.value), sizes[0])
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for name in filter(re.compile(_ONLY.value).search, VERBS | CALLS):
            for items in sizes if name in CALLS or VERBS[name].sized else [1]:
                (folder := Path(scratch, str(items))).mkdir(exist_ok=True)
                prepare(name, folder, items)
                rows.append(_row(name, folder, items))
                print(*rows[-1].values(), file=sys.stderr, flush=True)
    if not rows:
        raise app.UsageError(f"no job matches; they are {', '.join(VERBS | CALLS)}")
    if _OUT.value:
        tables.write_table(_OUT.value, {name: [row[name] for row in rows] for name in rows[0]})
    print(as_text(rows))


if __name__ == "__main__":
    app.run(main)
