"""Vectors as three separate arrays, and the few array helpers that every kernel needs.

With the batch as the only axis of each component, XLA fills its SIMD lanes with tracks. A trailing axis of three
leaves them mostly empty.
"""

import dataclasses
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp

from trackjax.fusion import once

Tree = TypeVar("Tree")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Vec:
    """Any number of 3-vectors. The components broadcast as arrays do."""

    x: jax.Array
    y: jax.Array
    z: jax.Array

    @classmethod
    def from_rows(cls, rows: Any) -> Self:
        """Splits `[..., 3]`."""
        return cls(rows[..., 0], rows[..., 1], rows[..., 2])

    def __add__(self, other: "Vec") -> "Vec":
        return Vec(self.x + other.x, self.y + other.y, self.z + other.z)

    def __sub__(self, other: "Vec") -> "Vec":
        return Vec(self.x - other.x, self.y - other.y, self.z - other.z)

    def __mul__(self, factor: jax.Array | float) -> "Vec":
        return Vec(self.x * factor, self.y * factor, self.z * factor)

    def dot(self, other: "Vec") -> jax.Array:
        return self.x * other.x + self.y * other.y + self.z * other.z

    def dot_xy(self, other: "Vec") -> jax.Array:
        return self.x * other.x + self.y * other.y

    def cross(self, other: "Vec") -> "Vec":
        return Vec(
            self.y * other.z - self.z * other.y,
            self.z * other.x - self.x * other.z,
            self.x * other.y - self.y * other.x,
        )

    def norm(self) -> jax.Array:
        return jnp.sqrt(self.dot(self))

    def unit(self) -> "Vec":
        return self * (1 / self.norm())

    def components(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        return self.x, self.y, self.z

    def about(self, axis: int) -> "Vec":
        """Renames the components cyclically so that `axis` (0 for x) becomes z."""
        parts = self.components()
        return Vec(parts[(axis + 1) % 3], parts[(axis + 2) % 3], parts[axis])


def choose(condition: jax.Array, chosen: Tree, otherwise: Tree) -> Tree:
    """`jnp.where` over two pytrees of the same structure."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, otherwise)


def lookup(table: jax.Array, rows: jax.Array) -> jax.Array:
    """Returns `table[rows]`, with rows out of range clipped, which is the cheapest kind of gather."""
    return once(jnp.take(table, once(rows), axis=0, mode="clip"))


def lookup_columns(table: jax.Array, rows: jax.Array) -> list[jax.Array]:
    """Gathers whole rows of `[rows, columns]` at once and returns each column in the shape of `rows`."""
    return list(jnp.moveaxis(lookup(table, rows), -1, 0))
