"""How much the voxels say of a head: models for one energy at 50 mm. docs/electron-results.md has the scores.

    gammatpc run --config=configs/gammatpc_limits.py:VARIANT --workdir=runs/VARIANT

    specialist  only 300 keV, and an exactly known gain and diffusion
    large       the specialist with 12 times the weights
    noise_free  the specialist with no electronic noise and a threshold of one electron

Add `,1000` to a variant for 1 MeV.
"""

from ml_collections import ConfigDict

from gammatpc_jax import config as defaults


def get_config(variant: str = "specialist") -> ConfigDict:
    name, _, energy = variant.partition(",")
    energy_keV = float(energy or 300)
    config = defaults.get_config()
    config.data.energy_knots_keV, config.data.drift_knots_mm = (energy_keV, energy_keV), (50.0, 50.0)
    config.train.steps, config.train.batch_size, config.train.learning_rate = 4000, 512, 3e-3
    config.calibration.events = 0
    config.evaluation.energies_keV, config.evaluation.drifts_mm, config.evaluation.tracks = (
        (energy_keV,),
        (50.0,),
        20_000,
    )
    config.data.gain_jitter = config.data.diffusion_jitter = 0.0
    if name == "large":
        config.model.width, config.model.blocks, config.train.learning_rate = 384, 6, 1.5e-3
    elif name == "noise_free":
        config.detector.noise_e, config.detector.threshold_e = 0.0, 1.0
    elif name != "specialist":
        raise ValueError(f"unknown variant {name!r}")
    return config
