"""Between `[rows, 3]` arrays and the three columns, such as `head_x_mm`, that hold them in a table."""

import numpy as np


def names(pattern: str) -> list[str]:
    """Returns `head_x_mm`, `head_y_mm` and `head_z_mm` for `head_{}_mm`."""
    return [pattern.format(axis) for axis in "xyz"]


def split(pattern: str, vectors: np.ndarray, decimals: int = 6) -> dict[str, np.ndarray]:
    """Returns the three columns, without the digits that are only rounding error."""
    return dict(zip(names(pattern), np.round(vectors, decimals).T, strict=True))


def join(pattern: str, table: dict[str, np.ndarray]) -> np.ndarray:
    """Returns `[rows, 3]`."""
    return np.column_stack([table[name] for name in names(pattern)])
