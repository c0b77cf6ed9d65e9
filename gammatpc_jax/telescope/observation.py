"""The whole chain as a function of a config: photons, measurements, order, pointing and the image."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from gammatpc_jax import keys
from gammatpc_jax.detector import Detector
from gammatpc_jax.reconstruction.inference import Model
from gammatpc_jax.response.drift import nominal_energy_keV
from gammatpc_jax.sites import Ordering, Sites
from gammatpc_jax.telescope import imaging, performance
from gammatpc_jax.telescope.calorimetry import Calorimeter
from gammatpc_jax.telescope.error_tables import error_table
from gammatpc_jax.telescope.measurement import measure_sites
from gammatpc_jax.telescope.photons import Source, simulate_photons
from gammatpc_jax.telescope.sequencing import METHODS, sequence
from gammatpc_jax.telescope.volume import Volume
from trackjax.errors import InputError

MEASUREMENTS = ("full", "fast", "exact")
_DRIFT_SLACK = 1.05


class Observation(NamedTuple):
    sources: list[Source]
    pointings: dict[str, performance.Pointing]  # By measurement.
    sites: Sites  # Of the first measurement, like the next two.
    ordering: Ordering
    image: imaging.SkyImage | None  # None if no cone passed the cuts.
    metrics: dict[str, Any]


def sources_of(settings: ConfigDict) -> list[Source]:
    rows = settings.sources if all(isinstance(row, tuple | list) for row in settings.sources) else [settings.sources]
    if not all(len(row) in (3, 4) for row in rows):
        raise InputError("telescope.sources is a tuple of (keV, zenith, azimuth), each perhaps with a flux")
    return [Source(*row) for row in rows]


def check_settings(config: ConfigDict, model: Model, others: Mapping[str, Model]) -> None:
    """Raises before any work is done."""
    settings, asked = config.telescope, Detector(**config.detector)
    for source in sources_of(settings):
        source.check()
    Volume(**settings.volume).check()
    Calorimeter(**settings.calorimeter).check()
    if not settings.measurements or not set(settings.measurements) <= set(MEASUREMENTS):
        raise InputError(f"telescope.measurements is a tuple of some of {', '.join(MEASUREMENTS)}")
    if settings.ordering not in METHODS:
        raise InputError(f"telescope.ordering is {' or '.join(METHODS)}, not {settings.ordering!r}")
    if not 0 < settings.image.most_cones <= imaging.MAX_CONES or settings.image.iterations < 1:
        raise InputError(f"telescope.image needs an iteration, and most_cones from 1 to {imaging.MAX_CONES:,}")
    wanted = asked if asked.differences(Detector()) else model.detector
    longest_mm = Volume(**settings.volume).longest_drift_mm
    for name, one in ({"the model": model} | dict(others)).items():
        if differences := one.detector.differences(wanted):
            raise InputError(f"{name} is for another detector: {', '.join(differences)}; see `gammatpc run`")
        if longest_mm > _DRIFT_SLACK * one.drift_range_mm[1]:
            raise InputError(
                f"{name} knows drifts up to {one.drift_range_mm[1]:g} mm, and the cells drift {longest_mm:g}; "
                "train one with longer data.drift_knots_mm"
            )


def _image(cones: performance.Cones, settings: ConfigDict) -> imaging.SkyImage | None:
    trusted = np.flatnonzero(performance.confident(cones, settings.cuts) & (cones.escape_probability < 0.5))
    sharpest = trusted[np.argsort(cones.sigma_deg[trusted])[: settings.image.most_cones]]
    options = {"iterations": settings.image.iterations, "use_directions": settings.image.use_directions}
    return imaging.sky_image(cones.take(sharpest), **options) if len(sharpest) else None


def observe(config: ConfigDict, model: Model, others: Mapping[str, Model] | None = None) -> Observation:
    """Measures one set of photons in each way that `config.telescope` asks, and the fast way with the `others`."""
    others = others or {}
    check_settings(config, model, others)
    settings, sources = config.telescope, sources_of(config.telescope)
    volume, to_sources = Volume(**settings.volume), np.array([source.to_source for source in sources])
    photon_key, table_key, measure_key = jax.random.split(keys.stream_key(config.seed, keys.TELESCOPE), 3)
    photons = simulate_photons(photon_key, sources, settings.photons, volume)
    area_cm2 = np.average(volume.projected_area_mm2(to_sources), weights=[source.weight for source in sources]) / 100
    fit = functools.partial(
        error_table, table_key, longest_drift_mm=volume.longest_drift_mm, tracks=settings.table_tracks
    )
    own_table = fit(model) if set(settings.measurements) != {"full"} else None
    ways: dict[str, dict[str, Any]] = {
        name: {"table": None if name == "full" else own_table, "exact_positions": name == "exact"}
        for name in settings.measurements
    }
    ways |= {f"fast, {name}": {"table": fit(other)} for name, other in others.items()}
    pointings, first = {}, None
    for name, way in ways.items():
        measured = measure_sites(
            measure_key, photons, model, volume=volume, calorimeter=Calorimeter(**settings.calorimeter), **way
        )
        ordering = sequence(measured.sites, method=settings.ordering, threshold_keV=_threshold_keV(config, model))
        pointings[name] = performance.pointing_of(measured, ordering, photons, to_sources, settings.cuts)
        first = first or (measured.sites, ordering, _image(pointings[name].cones, settings))
    assert first is not None
    metrics = {
        "version": 1,
        "photons": len(photons),
        "projected_area_cm2": float(area_cm2),
        "contained": float((photons.escaped_keV == 0).mean()),
        "sources": [dataclasses.asdict(source) for source in sources],
        "peaks": [peak._asdict() for peak in first[2].peaks()] if first[2] else [],
        "measurements": {
            n: performance.scores(p, photons=len(photons), area_cm2=area_cm2) for n, p in pointings.items()
        },
    }
    return Observation(sources, pointings, *first, metrics)


def _threshold_keV(config: ConfigDict, model: Model) -> float:
    wires = config.telescope.calorimeter
    return float(nominal_energy_keV(model.detector, wires.wire_threshold_sigmas * wires.wire_noise_e, np.zeros(())))
