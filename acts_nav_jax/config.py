"""The settings of every acts-nav verb. Change one with `--config.a.b=value`, or many in a file for `--config`."""

import math

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from trackjax.training_config import training_defaults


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
    data.graph_tracks = 4_000_000
    data.network_tracks = 200_000
    data.test_tracks = 20_000
    data.soft_fraction = 0.3  # The share of training tracks that is flat in log pT.
    data.network_fraction = 0.25  # Of tracks from a file, the share that trains the network and not the graph.

    config.model = model = ConfigDict()
    model.slots = 24  # Successors kept for each node of the graph.
    model.vertex_split = (16, 32, 16)  # Bins of the vertex's z, and of the direction's theta and phi.
    model.width = 8  # Of the hidden layer that runs once for each candidate.
    model.context_width = 32  # Of the one that runs once for each step.

    config.train = training_defaults()
    config.train.steps = 6000
    config.train.batch_size = 1024
    config.train.learning_rate = 2e-2
    config.train.log_every_steps = 100
    return config
