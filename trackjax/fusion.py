"""Control over what XLA fuses."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import TypeVar

import jax
from jax.experimental.xla_metadata import set_xla_metadata

Tree = TypeVar("Tree")
_STEERING = contextvars.ContextVar("steering", default=True)


@contextlib.contextmanager
def left_to_the_compiler() -> Iterator[None]:
    """Makes `once` do nothing in what is traced meanwhile, for a compiler other than XLA."""
    token = _STEERING.set(False)
    try:
        yield
    finally:
        _STEERING.reset(token)


def once(tree: Tree) -> Tree:
    """Returns its argument, and makes XLA store it rather than fuse its computation into whatever uses it.

    Left alone, the CPU compiler repeats long expressions in every user, and a fused gather makes its user scalar.
    """
    if not _STEERING.get():
        return tree
    if jax.__version_info__ >= (0, 12):
        return jax.lax.optimization_barrier(tree)
    with set_xla_metadata(inlineable="false"):  # Older compilers drop barriers before they fuse, but keep such calls.
        return jax.jit(lambda same: same)(tree)
