"""Two settings of the target-prediction navigator of arXiv:2108.03068, with a pre-trained embedding.

    acts-nav sweep --config=configs/acts_nav_sweeps.py:VARIANT --workdir=runs/VARIANT

    embedding  the embedding's size
    split      the beam pipe's split: slices of the vertex's z, alone and with bins of the direction's phi

Add `,smoke` to a variant for points that take seconds.
"""

from ml_collections import ConfigDict

from acts_nav_jax import config as defaults
from trackjax.sweeps import Figures, Point, Sweep, grid

_PLOTTED = ["top1", "top3", "first_step_top1"]


def get_config(variant: str = "embedding") -> ConfigDict:
    name, _, size = variant.partition(",")
    if name not in ("embedding", "split") or size not in ("", "smoke"):
        raise ValueError(f"unknown variant {variant!r}; choose embedding or split, with or without ',smoke'")
    config = defaults.get_config()
    config.model.kind, config.model.embedding = "target", "pretrained"
    if size == "smoke":
        config.data.network_tracks, config.data.test_tracks = 2000, 200
        config.model.layers, config.model.units = 1, 32
        config.train.steps, config.train.batch_size = 100, 256
        config.embedding.train.steps, config.embedding.train.batch_size = 100, 1024
    return config


def _measure_split(point: Point) -> Figures:
    z_slices, _, phi_bins = point.config.model.vertex_split
    metrics = point.run("run")
    return {"z_slices": z_slices, "phi_bins": phi_bins} | {name: metrics[name] for name in [*_PLOTTED, "missing_edge"]}


def get_sweep(variant: str = "embedding") -> Sweep:
    if variant.startswith("embedding"):
        return Sweep(grid({"embedding.size": [3, 5, 10, 20, 50]}), plotted=_PLOTTED)
    splits = [(z_slices, 1, phi_bins) for phi_bins in (1, 16) for z_slices in (1, 10, 40, 400)]
    return Sweep(grid({"model.vertex_split": splits}), _measure_split, _PLOTTED, against=["z_slices", "phi_bins"])
