"""Navigators for the generic detector; the variants serve any other with `--geometry`.

    acts-nav run --workdir=runs/generic --config=configs/acts_nav_generic.py[:variant]

With no variant, this trains the shipped model: about one CPU-minute, for 99.9% of first guesses right.

    solenoid  in the field map of ACTS' solenoid
    kinked    with multiple scattering and energy loss
    quick     seconds of data and training, for small detectors and for tests
"""

from ml_collections import ConfigDict

from acts_nav_jax import config as defaults
from trackjax.errors import InputError


def get_config(variant: str = "") -> ConfigDict:
    config = defaults.get_config()
    if variant == "solenoid":
        config.field.kind = "solenoid"
    elif variant == "kinked":
        config.material.scattering = config.material.energy_loss = True
    elif variant == "quick":
        config.data.graph_tracks = 20_000
        config.data.network_tracks = 5000
        config.data.test_tracks = 2000
        config.model.slots = 8
        config.model.vertex_split = (2, 8, 2)
        config.train.steps = 400
        config.train.batch_size = 256
        config.train.log_every_steps = 20
    elif variant:
        raise InputError(f"there is no variant {variant!r}; choose solenoid, kinked or quick")
    return config
