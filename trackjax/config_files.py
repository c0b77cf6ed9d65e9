"""What a config file declares beside its `get_config`, and settings named as on the command line."""

import dataclasses
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from ml_collections import ConfigDict

from trackjax.errors import InputError

Declared = TypeVar("Declared")


@dataclasses.dataclass(frozen=True)
class ConfigFile:
    """Where a verb's config came from. A verb's parameter named `config_file` receives it."""

    name: str  # FILE[:variant]
    overridden: frozenset[str] = frozenset()  # The settings given as `--config.a.b=value`.

    def declared(self, function_name: str, kind: type[Declared]) -> Declared:
        """Returns what the file's function gives for the variant."""
        path, *variant = self.name.split(":", 1)
        module = types.ModuleType("config_file")
        module.__file__ = path
        # Not imported, so that its functions are pickled whole for the processes that measure points.
        exec(compile(Path(path).read_bytes(), path, "exec"), vars(module))
        if function_name not in vars(module):
            raise InputError(f"{path} has no {function_name}(); give a --config that has. The verb `config` writes one")
        try:
            declared = vars(module)[function_name](*variant)
        except Exception as error:
            raise InputError(f"{function_name}() of {path}: {describe(error)}") from error
        if not isinstance(declared, kind):
            raise InputError(f"{function_name}() of {path} must return a {kind.__module__}.{kind.__name__}")
        return declared


def describe(error: Exception) -> str:
    """Returns a refusal's message as it is, and any other error's with its kind."""
    return str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"


def with_changes(config: ConfigDict, changes: Mapping[str, Any]) -> ConfigDict:
    """Returns a copy with other values for some dotted names, each of which must exist and keep its type."""
    changed = config.copy_and_resolve_references()
    for name, value in changes.items():
        try:
            if isinstance(changed[name], ConfigDict):
                raise InputError(f"{name} is a section; name the settings in it")
            changed.update_from_flattened_dict({name: value})
        except (KeyError, AttributeError, IndexError) as error:
            raise InputError(f"there is no such setting: {name}") from error
        except TypeError as error:
            raise InputError(f"{name} cannot be {value!r}: {error}") from error
    return changed
