"""A matrix product with half-width operands, for training."""

import jax
import jax.numpy as jnp

from trackjax.fusion import once


def _product(left: jax.Array, right: jax.Array) -> jax.Array:
    # XLA's CPU backend has a fast path for bfloat16 only if the sum is float32 and the left operand is not transposed.
    left, right = once((left.astype(jnp.bfloat16), right.astype(jnp.bfloat16)))
    return jnp.matmul(left, right, preferred_element_type=jnp.float32)


@jax.custom_vjp
def bfloat16_matmul(left: jax.Array, right: jax.Array) -> jax.Array:
    """Multiplies two float32 matrices, rounded to bfloat16, and does the same for the gradients."""
    return _product(left, right)


bfloat16_matmul.defvjp(
    lambda left, right: (_product(left, right), (left, right)),
    lambda operands, slope: (_product(slope, operands[1].T), _product(operands[0].T, slope)),
)
