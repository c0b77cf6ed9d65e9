"""What is timed, and on what. The inputs mix energies, drifts and vertices unlike those of training and tests."""

import functools
import math
import pickle
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import acts_nav_jax as nav
import gammatpc_jax as argon
from acts_nav_jax.config import get_config
from acts_nav_jax.io.tracks import StoredTracks, write_tracks
from acts_nav_jax.propagation.gun import shoot
from gammatpc_jax import cli
from gammatpc_jax.io import columns
from trackjax import ragged, tables
from trackjax.commands import enable_compilation_cache

SEED = 8128
SOURCES = (argon.Source(662.0, 25.0, 200.0), argon.Source(1333.0, 110.0, 40.0))


class Verb(NamedTuple):
    """`{n}` in its words is the number of items, and `{steps}` as many training examples in batches of 100."""

    words: str
    sized: bool = True
    peer: str | None = None


_TRAIN = "--workdir=out --config.train.batch_size=100 --config.train.steps={steps}"
_TRACKS = "--config.data.graph_tracks={n} --config.data.network_tracks={n}"
VERBS = {
    "gammatpc --help": Verb("predict --help", sized=False),
    "gammatpc config": Verb("config --out=out/config.py", sized=False),
    "gammatpc simulate": Verb("simulate --energy_keV=1000 --tracks={n} --out=out/tracks.h5", peer="electrons"),
    "gammatpc readout": Verb("readout tracks.h5 --drift_mm=70 --out=out/voxels.csv"),
    "gammatpc predict": Verb("predict voxels.csv --out=out/heads.csv"),
    "gammatpc predict --split": Verb("predict voxels.h5 --split --out=out/sites.csv"),
    "gammatpc evaluate": Verb("evaluate voxels.h5 --out=out/metrics.json"),
    "gammatpc calibrate": Verb("calibrate --out=out --config.calibration.events={calibration_events}"),
    "gammatpc show": Verb("show voxels.csv --out=out/event.png"),
    "gammatpc train": Verb(f"train {_TRAIN}"),
    "gammatpc run": Verb(f"run {_TRAIN} --config.calibration.events={{calibration_events}}"),
    "gammatpc sweep": Verb("sweep --config=study.py:smoke --workdir=out --index=0", sized=False),
    "gammatpc search": Verb("search --config=study.py:smoke --workdir=out --trials=1", sized=False),
    "gammatpc sequence": Verb("sequence sites.csv --out=out/ordered.csv"),
    "gammatpc telescope": Verb(
        "telescope --workdir=out --config.telescope.photons={n} --config.telescope.measurements=('fast',)"
    ),
    "acts-nav --help": Verb("navigate --help", sized=False),
    "acts-nav geometry": Verb("geometry", sized=False),
    "acts-nav simulate": Verb("simulate --tracks={n} --out=out/tracks.h5", peer="acts"),
    "acts-nav navigate": Verb("navigate particles.csv --out=out/hits.csv", peer="acts"),
    "acts-nav evaluate": Verb("evaluate tracker.h5 --out=out/metrics.json"),
    "acts-nav show": Verb("show tracker.h5 --out=out/tracks.png"),
    "acts-nav train": Verb(f"train {_TRAIN} {_TRACKS}"),
    "acts-nav run": Verb(f"run {_TRAIN} {_TRACKS}"),
    "acts-nav export": Verb("export --out=out/navigator.onnx", sized=False),
}


class Inputs:
    """Made when first asked for, and kept in a folder for the timed processes."""

    def __init__(self, folder: Path, items: int) -> None:
        self.folder, self.items, self.key = folder, items, jax.random.key(SEED)

    def _kept(self, name: str, make: Callable[[], Any]) -> Any:
        if not (path := self.folder / f"{name}.pickle").exists():
            path.write_bytes(pickle.dumps(make()))
        return pickle.loads(path.read_bytes())

    def _uniform(self, low: float, high: float, stream: int) -> np.ndarray:
        return np.random.default_rng([SEED, stream]).uniform(low, high, self.items)

    @property
    def drift_mm(self) -> np.ndarray:
        return self._uniform(10, 190, 0)

    @property
    def tracks(self) -> argon.Tracks:
        return self._kept("tracks", lambda: argon.simulate_tracks(self.key, self._uniform(80, 1500, 1)))

    @property
    def voxels(self) -> argon.Voxels:
        return self._kept("voxels", lambda: argon.read_out(self.key, self.tracks, self.drift_mm))

    @property
    def truth(self) -> Any:
        return self.voxels.truth

    @property
    def photons(self) -> Any:
        def make() -> Any:
            photons = argon.simulate_photons(self.key, SOURCES, 2 * self.items + 20)
            return photons.select(np.flatnonzero(np.diff(photons.offsets) >= 3)[: self.items])

        return self._kept("photons", make)

    @property
    def table(self) -> Any:
        return self._kept(
            "../table", lambda: argon.error_table(self.key, argon.load_model(), longest_drift_mm=175, tracks=50)
        )

    @property
    def sites(self) -> argon.Sites:
        photons, rng = self.photons, np.random.default_rng(SEED)
        energy_keV = rng.normal(photons.energy_keV, np.sqrt(photons.energy_keV / 10))
        return argon.Sites(photons.offsets, np.arange(len(photons)), rng.normal(photons.xyz_mm, 0.35), energy_keV)

    @property
    def evta(self) -> Path:
        if not (path := self.folder / "sites.evta.gz").exists():
            argon.write_evta(path, self.sites)
        return path

    @property
    def cones(self) -> Any:
        sites, ones = self.sites, np.ones(self.items)
        order = np.arange(len(sites.energy_keV)) - sites.offsets[ragged.owners(sites.offsets)]
        return argon.cones_of(sites, argon.Ordering(order, self.photons.incident_keV, 10 * ones, ones, 0 * ones, ones))

    @property
    def particles(self) -> nav.Particles:
        gun = get_config().particles
        gun.update(vertex_sigma_mm=(1.0, 1.0, 80.0), min_eta=-3.5, max_eta=3.5)
        return shoot(np.random.default_rng(SEED), self.items, gun, soft_fraction=0.5)

    def _write_sites(self, path: Path) -> None:
        sites = self.sites
        table = {"event": ragged.owners(sites.offsets), "energy_keV": sites.energy_keV.round(3)}
        tables.write_table(path, table | columns.split("{}_mm", sites.xyz_mm, 3))

    def _write_config(self, _: Path) -> None:
        shutil.copy(Path(cli.__file__).with_name("starter_config.py"), self.folder / "study.py")

    def _write_particles(self, path: Path) -> None:
        position_mm, direction, qop = self.particles
        table = columns.split("v{}", position_mm) | columns.split("p{}", direction / np.abs(qop)[:, None])
        tables.write_table(path, table | {"q": np.sign(qop)})

    def _write_tracker(self, path: Path) -> None:
        write_tracks(
            path, StoredTracks(nav.Tracks(self.particles, nav.load_navigator().navigate(*self.particles)), None, {})
        )

    def write_files(self, words: list[str]) -> None:
        """Writes those of the verbs' input files that the words name."""
        writers: dict[str, Callable[[Path], None]] = {
            "tracks.h5": lambda path: argon.write_tracks(path, self.tracks),
            "voxels.csv": lambda path: argon.write_voxels(path, self.voxels),
            "voxels.h5": lambda path: argon.write_voxels(path, self.voxels),
            "--config=study.py:smoke": self._write_config,
            "sites.csv": self._write_sites,
            "particles.csv": self._write_particles,
            "tracker.h5": self._write_tracker,
        }
        for name in writers.keys() & words:
            if not (self.folder / name).exists():
                writers[name](self.folder / name)


class Call(NamedTuple):
    prepare: Callable[[Inputs], Callable[[], Any]]  # Loads the inputs, and returns the call with them bound.
    peer: str | None = None


bind = functools.partial
CALLS = {
    "simulate_tracks": Call(lambda i: bind(argon.simulate_tracks, i.key, np.full(i.items, 1000.0)), "electrons"),
    "read_out": Call(lambda i: bind(argon.read_out, i.key, i.tracks, i.drift_mm)),
    "Model.predict": Call(lambda i: bind(argon.load_model().predict, i.voxels, mixture=False)),
    "simulate_photons": Call(
        lambda i: bind(argon.simulate_photons, i.key, argon.Source(1000, 64, 0), i.items), "photons"
    ),
    "measure_sites, full": Call(lambda i: bind(argon.measure_sites, i.key, i.photons, argon.load_model())),
    "measure_sites, fast": Call(
        lambda i: bind(argon.measure_sites, i.key, i.photons, argon.load_model(), table=i.table)
    ),
    "sequence": Call(lambda i: bind(argon.sequence, i.sites)),
    "metrics": Call(lambda i: bind(argon.metrics, argon.load_model().predict(i.voxels), i.truth)),
    "write_evta": Call(lambda i: bind(argon.write_evta, i.folder / "written.evta.gz", i.sites)),
    "read_megalib": Call(lambda i: bind(argon.read_megalib, i.evta)),
    "sky_image": Call(lambda i: bind(argon.sky_image, i.cones)),
    "Navigator.navigate": Call(lambda i: bind(nav.load_navigator().navigate, *i.particles), "acts"),
    "Navigator.navigate, learned": Call(
        lambda i: bind(nav.load_navigator().navigate, *i.particles, method="learned"), "acts"
    ),
}


def words_of(name: str, items: int) -> list[str]:
    sizes = {"n": items, "steps": math.ceil(items / 100), "calibration_events": max(items, 1000)}
    return [str(Path(sys.executable).with_name(name.split()[0])), *VERBS[name].words.format(**sizes).split()]


def prepare(name: str, folder: Path, items: int) -> None:
    """Makes a job's inputs."""
    enable_compilation_cache()
    inputs = Inputs(folder, items)
    if name in CALLS:
        CALLS[name].prepare(inputs)
    else:
        inputs.write_files(words_of(name, items))
