"""The settings of every acts-nav verb. Change one with `--config.a.b=value`, or many in a file for `--config`."""

import math
from typing import Any

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from trackjax.errors import InputError
from trackjax.training_config import training_defaults

_PAPER_DATA = {"network_tracks": 333_000, "soft_fraction": 0.0}
_EVERY_EDGE = {"slots": 4096}
# What each `model.kind` puts in the settings that `get_config` leaves open. The networks of target and score are those
# of arXiv:2108.03068, Table 1, with a few minutes of training.
KIND_DEFAULTS: dict[str, dict[str, dict[str, Any]]] = {
    "parabola": {
        "data": {"network_tracks": 200_000, "soft_fraction": 0.3},
        "model": {"slots": 24, "vertex_split": (16, 32, 16)},
        "train": {"steps": 6000, "batch_size": 1024, "learning_rate": 2e-2, "optimizer": "adamw"},
    },
    "graph": {"data": _PAPER_DATA, "model": _EVERY_EDGE | {"vertex_split": (40, 1, 1)}},
    "target": {
        "data": _PAPER_DATA,
        "model": _EVERY_EDGE | {"vertex_split": (40, 1, 1), "layers": 3, "units": 500, "embedding": "pretrained"},
        "train": {"steps": 3000, "batch_size": 4096, "learning_rate": 5e-3, "optimizer": "muon"},
    },
    "score": {
        "data": _PAPER_DATA,
        "model": _EVERY_EDGE | {"vertex_split": (400, 1, 16), "layers": 4, "units": 750, "embedding": "centres"},
        "train": {"steps": 1500, "batch_size": 1024, "learning_rate": 3e-3, "optimizer": "muon"},
    },
    "recurrent": {
        "data": _PAPER_DATA,
        "model": _EVERY_EDGE | {"vertex_split": (400, 1, 16), "layers": 3, "units": 128, "embedding": "centres"},
        "train": {"steps": 10_000, "batch_size": 32, "learning_rate": 5e-3, "optimizer": "muon"},  # Runs of 32 steps.
    },
}


def _field() -> ConfigDict:
    """With nothing set, the field is the model's, and for a new model 2 T along z."""
    field = ConfigDict()
    # constant; solenoid (as ACTS computes it); ideal_solenoid (by Biot and Savart); or map, from `path`.
    field.kind = placeholder(str)
    field.bx_tesla = placeholder(float)  # 0 if not set, like by_tesla.
    field.by_tesla = placeholder(float)
    field.bz_tesla = placeholder(float)  # 2 if not set; at the centre of a solenoid. 0 gives straight lines.
    field.radius_mm = placeholder(float)  # Of a solenoid: 1200, 6000 and 200 if not set.
    field.length_mm = placeholder(float)
    field.coils = placeholder(int)
    field.path = placeholder(str)  # A table of r_mm, z_mm, br_tesla and bz_tesla on an even grid.
    return field


def _particles() -> ConfigDict:
    """The sample of arXiv:2108.03068: muons of either charge, flat in pT, eta and phi."""
    particles = ConfigDict()
    particles.min_pt_gev = 0.1
    particles.max_pt_gev = 100.0
    particles.min_eta = -4.0
    particles.max_eta = 4.0
    particles.min_phi = -math.pi
    particles.max_phi = math.pi
    particles.vertex_mm = (0.0, 0.0, 0.0)
    particles.vertex_sigma_mm = (0.015, 0.015, 55.0)
    return particles


def _model() -> ConfigDict:
    model = ConfigDict()
    model.kind = "parabola"  # Ours. The paper's are graph, target and score; recurrent is score with a memory.
    model.slots = placeholder(int)  # Successors kept for each node of the graph.
    model.vertex_split = placeholder(tuple)  # Bins of the vertex's z, and of the direction's theta and phi.
    model.width = 8  # Of a parabola's hidden layer that runs once for each candidate.
    model.context_width = 32  # Of the one that runs once for each step.
    # The rest is for target, score and recurrent.
    model.layers = placeholder(int)
    model.units = placeholder(int)
    model.embedding = placeholder(str)  # centres or pretrained.
    model.negatives = 2  # Wrong successors shown with each right one.
    model.bfloat16 = False  # Trains target or score with half-width products: faster where the hardware has them.
    return model


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.seed = 0
    config.field = _field()
    config.particles = _particles()

    config.material = material = ConfigDict()  # In the modules, taken as silicon.
    material.scattering = False
    material.energy_loss = False
    material.mass_gev = 0.1056583755
    material.thickness_mm = placeholder(float)  # Of every module, in place of the geometry's.

    config.navigate = navigate = ConfigDict()
    navigate.method = "exact"  # The fastest. Or learned, neighbours or oracle.
    navigate.turns = 0.5  # The path limit, in turns of 2 pi p / |qB|.
    navigate.path_limit_mm = placeholder(float)  # Takes the place of `turns`.
    navigate.passive = False  # Also report surfaces that are not sensitive.

    config.learned = learned = ConfigDict()
    learned.tries = 3  # How many of the ranker's best are intersected.
    learned.max_doubt = 1e-3  # The exact search answers if the ranker gives other surfaces more probability.

    config.data = data = ConfigDict()  # Simulated tracks.
    data.graph_tracks = 4_000_000  # For the kind parabola. The others make their graph of the network's tracks.
    data.network_tracks = placeholder(int)
    data.test_tracks = 20_000
    data.soft_fraction = placeholder(float)  # The share of training tracks that is flat in log pT.
    data.network_fraction = 0.25  # Of tracks from a file, the share that trains a parabola's network, not its graph.
    data.graph_from = "training_tracks"  # Or all_tracks, as in the paper: `run` then adds its test tracks to the graph.

    config.model = _model()
    config.embedding = embedding = ConfigDict()  # If it is pre-trained.
    embedding.size = 10
    embedding.train = training_defaults()
    embedding.train.update(steps=3000, batch_size=16_384, learning_rate=3e-2, log_every_steps=100)

    config.train = train = training_defaults()
    train.steps, train.batch_size = placeholder(int), placeholder(int)
    train.learning_rate, train.optimizer = placeholder(float), placeholder(str)
    train.log_every_steps = 100
    return config


def with_kind_defaults(config: ConfigDict) -> ConfigDict:
    """Returns a copy in which whatever was left open is as `KIND_DEFAULTS` has it."""
    if config.model.kind not in KIND_DEFAULTS:
        raise InputError(f"model.kind is {config.model.kind!r}; choose one of {', '.join(KIND_DEFAULTS)}")
    config = config.copy_and_resolve_references()
    for section, values in KIND_DEFAULTS[config.model.kind].items():
        config[section].update({name: value for name, value in values.items() if config[section][name] is None})
    return config
