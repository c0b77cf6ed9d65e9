"""Streams of random numbers that follow from one JAX key."""

import jax
import numpy as np

# Folded into the seed, so that no event serves two purposes.
TRAINING, TEST, SIMULATE, READOUT, CALIBRATION, TELESCOPE = range(1, 7)


def stream_key(seed: int, stream: int) -> jax.Array:
    return jax.random.fold_in(jax.random.key(seed), stream)


@jax.jit
def bulk_key(key: jax.Array) -> jax.Array:
    """Returns a Philox key seeded by `key`; Philox draws twice as fast as JAX's default on a CPU."""
    return jax.random.wrap_key_data(jax.random.bits(key, (2,), "uint32"), impl="philox4x32")


def host_generator(key: jax.Array) -> np.random.Generator:
    """Returns a NumPy generator seeded by `key`, for draws whose number varies and would be compiled anew each time."""
    return np.random.default_rng(np.asarray(jax.random.key_data(key)))
