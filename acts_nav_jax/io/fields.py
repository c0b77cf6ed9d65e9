"""Fields from settings, from r-z tables, and as stored with models and tracks."""

import dataclasses
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from acts_nav_jax.propagation import fields
from trackjax import files, tables
from trackjax.errors import InputError

_COLUMNS = ("r_mm", "z_mm", "br_tesla", "bz_tesla")
_SMALLEST_MAP_MM = 20.0
_SETTINGS_BY_KIND = {
    "constant": {"bx_tesla", "by_tesla", "bz_tesla"},
    "solenoid": {"bz_tesla", "radius_mm", "length_mm", "coils"},
    "ideal_solenoid": {"bz_tesla", "radius_mm", "length_mm", "coils"},
    "map": {"path"},
}


def read_field_map(path: files.PathLike) -> fields.FieldMap:
    table = tables.read_table(path, dict.fromkeys(_COLUMNS, float))
    if max(np.abs(table[name]).max() for name in ("r_mm", "z_mm")) < _SMALLEST_MAP_MM:
        raise InputError(f"{path}: the map ends within {_SMALLEST_MAP_MM:g} mm of the origin; is it in metres?")
    return fields.field_map(*(table[name] for name in _COLUMNS))


def field_from_config(section: ConfigDict) -> fields.Field | None:
    """Returns the field that `config.field` describes, or None if nothing in it is set."""
    given = {name: value for name, value in section.items() if value is not None}
    if not given:
        return None
    kind = given.pop("kind", "map" if "path" in given else "constant")
    if kind not in _SETTINGS_BY_KIND:
        raise InputError(f"field.kind is {kind!r}; choose one of {', '.join(_SETTINGS_BY_KIND)}")
    if stray := sorted(given.keys() - _SETTINGS_BY_KIND[kind]):
        raise InputError(f"field.{stray[0]} does not apply to a {kind} field")
    if kind == "constant":
        return fields.constant_field(**given)
    if kind != "map":
        return fields.solenoid(**given, as_in_acts=kind == "solenoid")
    if not given:
        raise InputError("a field map needs field.path")
    return read_field_map(given["path"])


def field_arrays(field: fields.Field) -> dict[str, np.ndarray]:
    if not isinstance(field, fields.ConstantField | fields.FieldMap):
        raise InputError(f"only constant fields and r-z maps can be stored, not a {type(field).__name__}")
    return dataclasses.asdict(field)


def field_from_arrays(arrays: dict[str, Any]) -> fields.Field:
    return fields.FieldMap(**arrays) if "limits_mm" in arrays else fields.ConstantField(**arrays)
