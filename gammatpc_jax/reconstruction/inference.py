"""A trained model: voxels in, heads out."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from gammatpc_jax.detector import Detector
from gammatpc_jax.events import Heads, Mixture, Voxels, concatenate
from gammatpc_jax.reconstruction import splitting
from gammatpc_jax.reconstruction.calibration import Calibration, fit_calibration
from gammatpc_jax.reconstruction.checks import checked_chunks
from gammatpc_jax.reconstruction.clusters import Clusters, blur_variance, find_clusters
from gammatpc_jax.reconstruction.distributions import Summary, summarise
from gammatpc_jax.reconstruction.networks import Predictor, make_predictor
from gammatpc_jax.reconstruction.seams import NO_SIGNAL_CHANCE, Prediction, Views
from gammatpc_jax.response import drift
from trackjax import devices, files, ragged, streams, workdirs
from trackjax.errors import InputError

SHIPPED_MODEL = Path(__file__).parents[1] / "data"

_KIND, _VERSION = "gammatpc model", 1
_CHUNK_LIMIT = streams.Limit(items=2**13, rows=2**21)
_EMPTY_WIDTH_MM = 1000.0  # An event with no voxel could be anywhere in a telescope.
_JITTERS_BORNE = 2.2  # The default jitter of 5% then allows 10% either way.
_MOST_NOISE_THRESHOLDS = 10  # No group of noise voxels holds this much charge.
_ENERGY_MARGIN = 1.15  # The measured energy of an event at the edge of the training range scatters about it.


@functools.partial(jax.jit, static_argnums=0)
def predict_views(predictor: Predictor, variables: Any, views: Views) -> tuple[Prediction, Summary]:
    """Returns each event's distribution and its summary, with lengths in voxels from the cluster's origin."""
    prediction = predictor(variables, views)
    return prediction, jax.vmap(summarise)(prediction.mixture)


@dataclasses.dataclass(frozen=True)
class Model:
    """A network with the settings that made it. Get one from `load_model`."""

    config: ConfigDict
    variables: Any  # Flax's.
    energy_range_keV: tuple[float, float]  # Of its training events, like the next.
    drift_range_mm: tuple[float, float]
    calibration: Calibration | None = None

    @property
    def detector(self) -> Detector:
        """The detector that it was trained for."""
        return Detector(**self.config.detector)

    def save(self, folder: files.PathLike) -> None:
        """Writes `model.h5`, which holds all that `load_model` needs."""
        ranges = {"energy_range_keV": self.energy_range_keV, "drift_range_mm": self.drift_range_mm}
        arrays = self.variables | ({"calibration": self.calibration._asdict()} if self.calibration else {})
        metadata = {"config": self.config.to_dict()} | ranges
        files.write_arrays(Path(folder, workdirs.MODEL_FILE), arrays, kind=_KIND, version=_VERSION, metadata=metadata)

    def has_weights_of(self, other: "Model") -> bool:
        ours, theirs = (workdirs.digest(jax.tree.leaves(model.variables)) for model in (self, other))
        return ours == theirs

    def calibrated(self, voxels: Voxels, *, energy_bins: int = 1, drift_bins: int = 1) -> "Model":
        """Returns this model with its regions calibrated afresh, on events that it was not trained on."""
        if voxels.truth is None:
            raise InputError("voxels to calibrate on need their truth")
        heads = dataclasses.replace(self, calibration=None).predict(voxels, mixture=False)
        calibration = fit_calibration(heads, voxels.truth, energy_bins=energy_bins, drift_bins=drift_bins)
        return dataclasses.replace(self, calibration=calibration)

    def predict(self, voxels: Voxels, *, mixture: bool = True, split: bool = False) -> Heads:
        """Returns one head for each event: that of its brightest track. Leaving out the mixture saves memory.

        With `split`, each track that stands out from the noise gets a head, under its event's id.
        """
        return concatenate(list(self.predict_chunks([voxels], mixture=mixture, split=split)))

    def predict_chunks(self, parts: Iterable[Voxels], *, mixture: bool = True, split: bool = False) -> Iterator[Heads]:
        """Is `predict` for one detector's voxels that come in parts. The heads are in order, but cut otherwise."""
        gain, diffusion = (_JITTERS_BORNE * self.config.data[name] for name in ("gain_jitter", "diffusion_jitter"))
        chunks = (
            voxels.select(np.r_[span.items])
            for voxels in checked_chunks(parts, self.detector, gain_slack=gain, diffusion_slack=diffusion)
            for span in streams.spans(voxels.offsets, _CHUNK_LIMIT)
        )

        def heads_of(chunk: Voxels) -> Heads:
            chunk = splitting.split_events(chunk, self.detector) if split else chunk
            heads = self._predict_chunk(jax.device_put(self.variables), chunk)
            heads = self.calibration.apply(heads) if self.calibration else heads
            heads = splitting.as_sites(heads, chunk, self.detector) if split else heads
            return heads if mixture else dataclasses.replace(heads, mixture=None)

        return devices.spread(heads_of, chunks)

    def _predict_chunk(self, variables: Any, voxels: Voxels) -> Heads:
        detector, predictor = self.detector, make_predictor(self.config)
        clusters, encoder = find_clusters(voxels, detector), predictor.network.encoder
        drift_mm, empty = clusters.origin_mm[:, 2], np.diff(clusters.offsets) == 0
        views, row = encoder.look(voxels, clusters, blur_variance(drift_mm, detector), detector)
        blocks = map(encoder.trim, ragged.blocks(views, predictor.events_per_call))
        results = jax.device_get([predict_views(predictor, variables, block) for block in blocks])
        prediction, summary = jax.tree.map(lambda array: array.take(row, axis=0), concatenate(results))

        # With no voxel at all, the network's wide component is stretched over the whole telescope.
        mixture, pitch_mm = prediction.mixture, detector.pitch_mm
        scale_mm = np.full(len(voxels), pitch_mm, np.float32)
        if empty.any():
            mixture.weight[empty] = np.eye(mixture.weight.shape[1])[-1]
            scale_mm[empty] = _EMPTY_WIDTH_MM / np.sqrt(mixture.covariance_mm2[empty, -1, 0, 0])
            for whole, wide in zip(
                summary, jax.jit(summarise)(jax.tree.map(lambda a: a[empty][0], mixture)), strict=True
            ):
                whole[empty] = wide
        charge_e = np.take(views.charge_e, row)
        nominal_keV = drift.nominal_energy_keV(detector, charge_e, drift_mm)
        energy_keV = np.where(empty, 0, nominal_keV * np.exp(prediction.log_energy_per_charge)).astype(np.float32)
        variances = prediction.aleatoric_variance, prediction.epistemic_variance
        aleatoric_mm, epistemic_mm = jax.tree.map(lambda variance: np.sqrt(variance) * scale_mm[:, None], variances)
        return Heads(
            event=voxels.event,
            head_mm=clusters.origin_mm + summary.head_mm * scale_mm[:, None],
            sigma_mm=summary.sigma_mm * scale_mm[:, None],
            half_width95_mm=summary.half_width95_mm * scale_mm[:, None],
            radius68_mm=summary.radius68_mm * scale_mm,
            radius95_mm=summary.radius95_mm * scale_mm,
            direction=summary.direction,
            cone68_deg=summary.cone68_deg,
            cone95_deg=summary.cone95_deg,
            energy_keV=energy_keV,
            status=self._status(clusters, prediction.lost, energy_keV, charge_e),
            mixture=_in_millimetres(mixture, clusters.origin_mm, scale_mm),
            aleatoric_mm=aleatoric_mm,
            epistemic_mm=epistemic_mm,
        )

    def _status(self, clusters: Clusters, lost: np.ndarray, energy_keV: np.ndarray, charge_e: np.ndarray) -> np.ndarray:
        spans = np.array([self.energy_range_keV, self.drift_range_mm])
        if self.calibration:  # Its factors say nothing of other energies and drifts than it saw.
            spans = spans.clip(self.calibration.spans[:, :1], self.calibration.spans[:, 1:])
        (lowest_keV, highest_keV), drifts_mm = spans
        # The track's brightest voxel, which gives `drift_mm`, can be a track's length from its head; noise, a window's.
        drift_mm, is_lost = clusters.origin_mm[:, 2], (lost > NO_SIGNAL_CHANCE) | (charge_e < self.detector.threshold_e)
        may_be_noise = is_lost & (charge_e < _MOST_NOISE_THRESHOLDS * self.detector.threshold_e)
        slack_mm = 1 + energy_keV / 500 + may_be_noise * self.detector.noise_window_voxels * self.detector.pitch_mm
        reasons = {
            "empty": np.diff(clusters.offsets) == 0,
            "drift_out_of_range": (drift_mm < drifts_mm[0] - slack_mm) | (drift_mm > drifts_mm[-1] + slack_mm),
            "no_signal": is_lost,
            "several_tracks": clusters.has_rival,
            "energy_out_of_range": (energy_keV < lowest_keV / _ENERGY_MARGIN)
            | (energy_keV > highest_keV * _ENERGY_MARGIN),
        }
        return np.select(list(reasons.values()), list(reasons), default="ok")


def _in_millimetres(mixture: Mixture, origin_mm: np.ndarray, scale_mm: np.ndarray) -> Mixture:
    return mixture.replace(
        mean_mm=origin_mm[:, None] + mixture.mean_mm * scale_mm[:, None, None],
        covariance_mm2=mixture.covariance_mm2 * scale_mm[:, None, None, None] ** 2,
    )


def model_path(folder: files.PathLike | None = None) -> Path:
    """Returns the file that `load_model` reads."""
    return workdirs.model_file(folder or SHIPPED_MODEL)


def load_model(folder: files.PathLike | None = None) -> Model:
    """Returns the model that `gammatpc train` left in `folder`, or the one that ships with the package."""
    arrays, metadata = files.read_arrays(model_path(folder), kind=_KIND, version=_VERSION, required=["params"])
    calibration = Calibration(**arrays.pop("calibration")) if "calibration" in arrays else None
    ranges = tuple(metadata["energy_range_keV"]), tuple(metadata["drift_range_mm"])
    return Model(ConfigDict(metadata["config"]), arrays, *ranges, calibration)
