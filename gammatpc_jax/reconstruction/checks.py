"""Refuses voxels that a model cannot read: an event with no charge, or another detector's output."""

import dataclasses
import logging
import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from scipy import special

from gammatpc_jax.detector import Detector
from gammatpc_jax.events import Voxels
from gammatpc_jax.reconstruction.clusters import find_clusters, grid_cells
from trackjax import ragged
from trackjax.errors import InputError

MAX_VOXELS_PER_EVENT = 2**20
_SAMPLE_EVENTS = 300
_ADVICE = "train a model for this detector with `gammatpc train --config.detector.NAME=VALUE`"


def check_voxels(voxels: Voxels, trained_for: Detector, *, gain_slack: float = 0, diffusion_slack: float = 0) -> None:
    """Raises unless the voxels are well formed and, as far as can be told, come from this detector.

    The slacks are logarithms of the factors by which its gain and diffusion may differ, with a warning.
    """
    _check_events(voxels)
    _check_source(voxels, trained_for, gain_slack, diffusion_slack)


def checked_chunks(
    chunks: Iterable[Voxels], trained_for: Detector, *, gain_slack: float = 0, diffusion_slack: float = 0
) -> Iterator[Voxels]:
    """Is `check_voxels` for the chunks of one file. Their detector is judged until a chunk holds a full sample."""
    is_judged = False
    for voxels in chunks:
        _check_events(voxels)
        if not is_judged:
            _check_source(voxels, trained_for, gain_slack, diffusion_slack)
            is_judged = voxels.detector is not None or bool(np.count_nonzero(np.diff(voxels.offsets)) >= _SAMPLE_EVENTS)
        yield voxels


def _check_events(voxels: Voxels) -> None:
    voxels.check()
    counts = np.diff(voxels.offsets)
    if counts.max() > MAX_VOXELS_PER_EVENT:
        raise InputError(
            f"event {voxels.event[counts.argmax()]} has {counts.max()} voxels, over {MAX_VOXELS_PER_EVENT}"
        )
    if (uncharged := (counts > 0) & (ragged.sum_rows(voxels.offsets, voxels.charge_e > 0) == 0)).any():
        raise InputError(f"event {voxels.event[uncharged.argmax()]} has no charge: its charge_e is never positive")


def _check_source(voxels: Voxels, trained_for: Detector, gain_slack: float, diffusion_slack: float) -> None:
    if voxels.detector is not None:
        _check_detector(voxels.detector, trained_for, gain_slack, diffusion_slack)
    elif (counts := np.diff(voxels.offsets)).any():
        # A table does not name its detector, but its grid and its faintest voxels give much of it away.
        sample = voxels.select(np.flatnonzero(counts)[:_SAMPLE_EVENTS])
        _check_pitch(sample, trained_for.pitch_mm)
        _check_threshold(voxels.charge_e, trained_for.threshold_e)
        _check_noise(sample, trained_for)


def _check_detector(theirs: Detector, ours: Detector, gain_slack: float, diffusion_slack: float) -> None:
    def apart(quantity: Callable[[Detector], float]) -> float:
        return abs(math.log(quantity(theirs) / quantity(ours)))

    tolerated = []
    if apart(lambda d: (1 - d.recombination_fraction) / d.energy_per_quantum_eV) <= gain_slack:
        tolerated += ["recombination_fraction", "energy_per_quantum_eV"]
    if apart(lambda d: d.transverse_diffusion_cm2_per_s) <= diffusion_slack:
        tolerated += ["transverse_diffusion_cm2_per_s"]
    theirs = dataclasses.replace(theirs, noise_window_voxels=ours.noise_window_voxels)
    if differences := theirs.differences(ours):
        problem = f"the voxels' detector is not the model's: {', '.join(differences)}"
        if dataclasses.replace(theirs, **{name: vars(ours)[name] for name in tolerated}).differences(ours):
            raise InputError(f"{problem}; {_ADVICE}")
        logging.getLogger(__name__).warning("%s. It was trained to bear this much.", problem)


def _check_pitch(voxels: Voxels, pitch_mm: float) -> None:
    cells = grid_cells(voxels, ragged.owners(voxels.offsets), voxels.xyz_mm[voxels.offsets[:-1]], pitch_mm)
    for name, steps in zip("xyz", cells.T, strict=True):
        # Even a track's own voxels have neighbours, unless the grid is a multiple of the one expected.
        if np.count_nonzero(steps) >= 20 and (stride := np.gcd.reduce(steps)) > 1:
            raise InputError(
                f"the voxels are {stride * pitch_mm:g} mm apart in {name}, but the model was trained for a pitch of "
                f"{pitch_mm:g} mm; check the units, or {_ADVICE}"
            )


def _check_threshold(charge_e: np.ndarray, threshold_e: float) -> None:
    faintest_e, brightest_e = charge_e.min(), charge_e.max()
    if len(charge_e) >= 500 and (faintest_e > 1.1 * threshold_e + 5 or brightest_e < threshold_e):
        raise InputError(
            f"the charges run from {faintest_e:g} to {brightest_e:g}, but the model was trained for a threshold of "
            f"{threshold_e:g} electrons; check their unit, or {_ADVICE}"
        )
    if faintest_e < threshold_e:
        logging.getLogger(__name__).warning(
            "%d voxels lie under the model's threshold of %g electrons and are not used. If the noise is lower too, %s",
            np.count_nonzero(charge_e < threshold_e),
            threshold_e,
            _ADVICE,
        )


def _check_noise(voxels: Voxels, detector: Detector) -> None:
    """Noise that is higher than the model's lifts more lone voxels over the threshold, and lifts them farther."""
    if not detector.noise_e:
        return
    lone_e = find_clusters(voxels, detector).lone_e
    chance = special.ndtr(-detector.threshold_e / detector.noise_e)
    usual_excess_e = -detector.noise_e * special.ndtri(chance / 2) - detector.threshold_e
    too_many = len(lone_e) > max(2 * chance * detector.noise_window_voxels**3 * len(voxels), 200)
    if too_many and np.median(lone_e) - detector.threshold_e > 1.25 * usual_excess_e + 0.5:
        raise InputError(
            f"the voxels are noisier than the {detector.noise_e:g} electrons that the model was trained for; {_ADVICE}"
        )
