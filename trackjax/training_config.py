"""The training loop's settings, apart from the loop so that reading a config imports no JAX."""

from ml_collections import ConfigDict


def training_defaults() -> ConfigDict:
    """Returns the section that `trackjax.training.train` reads from `config.train`."""
    train = ConfigDict()
    train.steps = 1000
    train.batch_size = 256  # Examples a step, over all devices.
    train.optimizer = "adamw"  # Or "muon", which orthogonalises the updates of the matrices named `kernel`.
    train.learning_rate = 1e-3  # The peak: it rises linearly, holds, and falls linearly to zero.
    train.warmup_fraction = 0.02
    train.decay_fraction = 0.7
    train.weight_decay = 0.0
    train.max_gradient_norm = 1.0
    train.members_at_once = 0  # On each device; 0 runs all as one `vmap`. Fewer need less memory and suit a CPU.
    train.log_every_steps = 50  # One row of the history.
    train.checkpoint_every_s = 60.0  # Wall time; the last step is always saved.
    return train
