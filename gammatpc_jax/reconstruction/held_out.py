"""Events to calibrate and to test on, which are never the ones trained on, nor each other."""

import logging
from typing import NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from gammatpc_jax import keys
from gammatpc_jax.detector import Detector
from gammatpc_jax.events import Tracks, Voxels
from gammatpc_jax.keys import host_generator
from gammatpc_jax.reconstruction import examples
from gammatpc_jax.reconstruction.calibration import fewest_events
from gammatpc_jax.reconstruction.distributions import LEVELS
from gammatpc_jax.reconstruction.inference import Model
from gammatpc_jax.response.readout import read_out
from gammatpc_jax.transport.simulation import ENERGY_RANGE_KEV, simulate_tracks
from trackjax.errors import InputError

_OWN_EVENTS_PER_BIN = 200  # With fewer, a calibration's own scatter is more than a trained mixture's error.


class Split(NamedTuple):
    training: Tracks | None = None  # None stands for simulated tracks.
    calibration: Tracks | None = None
    test: Tracks | None = None


def split_tracks(config: ConfigDict, tracks: Tracks) -> Split:
    """Shares out a user's tracks. None go to calibration if too few would."""
    if len(tracks) < 2 or not 0 < config.evaluation.held_out_fraction < 0.5:
        raise InputError("holding tracks out needs at least 2, and an evaluation.held_out_fraction between 0 and 0.5")
    order = np.random.default_rng(config.seed).permutation(len(tracks))
    held = max(int(config.evaluation.held_out_fraction * len(tracks)), 1)
    if held < _OWN_EVENTS_PER_BIN or not config.calibration.events:
        logging.getLogger(__name__).warning("No tracks are set aside for calibration, so the model will have none.")
        return Split(tracks.select(order[held:]), None, tracks.select(order[:held]))
    return Split(*(tracks.select(part) for part in (order[2 * held :], order[held : 2 * held], order[:held])))


def make_test_voxels(config: ConfigDict, detector: Detector, own: Tracks | None = None) -> Voxels:
    """Reads out fresh tracks at each energy of `config.evaluation`, or the given ones, at each of its drifts."""
    transport_key, readout_key = jax.random.split(keys.stream_key(config.seed, keys.TEST))
    settings, drifts = config.evaluation, len(config.evaluation.drifts_mm)
    if settings.tracks < 1 or not drifts:
        raise InputError("evaluation needs at least one track and one drift")
    if own is None:
        energy_keV = np.tile(np.repeat(settings.energies_keV, settings.tracks), drifts)
        tracks = simulate_tracks(transport_key, energy_keV, step_mm=config.data.step_mm)
    else:
        tracks = own.select(np.tile(np.arange(len(own)), drifts))
    return read_out(readout_key, tracks, np.repeat(settings.drifts_mm, len(tracks) // drifts), detector)


def check_calibration(config: ConfigDict) -> None:
    """Raises if fresh events could not fill the bins, so that a run finds out before it trains."""
    settings = config.calibration
    bins, fewest = settings.energy_bins * settings.drift_bins, fewest_events(max(LEVELS))
    if min(settings.energy_bins, settings.drift_bins) < 1 or settings.events < fewest * bins:
        raise InputError(f"calibration needs a bin or more of each kind, and at least {fewest} events for every bin")


def calibrate(config: ConfigDict, model: Model, own: Tracks | Voxels | None = None) -> Model:
    """Calibrates on given voxels, on given tracks read out once each, or on fresh tracks over the model's range.

    Given events get fewer bins than the config asks for, if they are too few to fill those well.
    """
    settings, data = config.calibration, model.config.data
    bins = {"energy_bins": settings.energy_bins, "drift_bins": settings.drift_bins}
    if own is None:
        check_calibration(config)
    elif (affordable := len(own) // _OWN_EVENTS_PER_BIN) < settings.energy_bins * settings.drift_bins:
        bins = {"energy_bins": min(max(affordable, 1), settings.energy_bins), "drift_bins": 1}
    if isinstance(own, Voxels):
        return model.calibrated(own, **bins)
    draw_key, transport_key, readout_key = jax.random.split(keys.stream_key(config.seed, keys.CALIBRATION), 3)
    rng = host_generator(draw_key)

    def spread(knots: tuple[float, ...], span: tuple[float, float], count: int) -> np.ndarray:
        return examples.between_knots(rng, tuple(np.unique(np.clip([*span, *knots], *span))), count)

    if own is None:
        energy_keV = spread(data.energy_knots_keV, model.energy_range_keV, settings.events).clip(*ENERGY_RANGE_KEV)
        own = simulate_tracks(transport_key, energy_keV, step_mm=data.step_mm)
    drift_mm = spread(data.drift_knots_mm, model.drift_range_mm, len(own))
    return model.calibrated(read_out(readout_key, own, drift_mm, model.detector), **bins)
