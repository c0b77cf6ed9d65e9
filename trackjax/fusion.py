"""Control over what XLA fuses."""

from typing import TypeVar

import jax
from jax.experimental.xla_metadata import set_xla_metadata

Tree = TypeVar("Tree")


def once(tree: Tree) -> Tree:
    """Returns its argument, and makes XLA store it rather than fuse its computation into whatever uses it.

    Left alone, the CPU compiler repeats long expressions in every user, and a fused gather makes its user scalar.
    """
    if jax.__version_info__ >= (0, 12):
        return jax.lax.optimization_barrier(tree)
    with set_xla_metadata(inlineable="false"):  # Older compilers drop barriers before they fuse, but keep such calls.
        return jax.jit(lambda same: same)(tree)
