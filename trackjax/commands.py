"""Turns typed functions into the verbs of an absl program.

A verb's positional parameters are its arguments, its keyword-only parameters are its flags, and one named `config`
receives `--config=FILE[:variant]` with its `--config.a.b=value` overrides. Nothing here imports JAX until a verb
runs, which keeps `--help` fast; verbs import what they need in their bodies for the same reason.
"""

import dataclasses
import inspect
import os
import sys
import typing
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import platformdirs
from absl import flags

from trackjax.errors import InputError

VerbFunction = TypeVar("VerbFunction", bound=Callable[..., None])

_DEFINE_BY_TYPE: dict[Any, Callable[..., Any]] = {
    bool: flags.DEFINE_boolean,
    float: flags.DEFINE_float,
    int: flags.DEFINE_integer,
    str: flags.DEFINE_string,
    Path: flags.DEFINE_string,
}


@dataclasses.dataclass(frozen=True)
class _Parameter:
    name: str
    kind: type
    help: str
    default: Any
    required: bool
    positional: bool

    def usage(self) -> str:
        if self.positional:
            return self.name.upper() if self.required else f"[{self.name.upper()}]"
        return f"--{self.name}" if self.default is None else f"--{self.name}={self.default}"

    def convert(self, value: Any) -> Any:
        return None if value is None else self.kind(value)


@dataclasses.dataclass(frozen=True)
class _Verb:
    function: Callable[..., None]
    example: str
    parameters: list[_Parameter]
    takes_config: bool

    @property
    def description(self) -> str:
        return inspect.getdoc(self.function) or ""


def _describe(parameter: inspect.Parameter) -> _Parameter:
    """Reads `name: Annotated[kind | None, "help"] = default`."""
    annotation, text = typing.get_args(parameter.annotation)
    kind = (typing.get_args(annotation) or (annotation,))[0]
    required = parameter.default is parameter.empty
    default = None if required else parameter.default
    return _Parameter(parameter.name, kind, text, default, required, parameter.kind != parameter.KEYWORD_ONLY)


def enable_compilation_cache() -> None:
    """Keeps compiled kernels between runs, in `JAX_COMPILATION_CACHE_DIR` or else the user's cache folder."""
    import jax

    folder = os.environ.get("JAX_COMPILATION_CACHE_DIR", str(platformdirs.user_cache_path("trackjax")))
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)


class Command:
    """A program of several verbs, such as `gammatpc`."""

    def __init__(self, name: str, summary: str, *, default_config: Path) -> None:
        """`default_config` is the file whose `get_config` holds the package's commented defaults."""
        self._name, self._summary, self._default_config = name, summary, default_config
        self._verbs: dict[str, _Verb] = {}

    def verb(self, *, example: str) -> Callable[[VerbFunction], VerbFunction]:
        """Registers a function whose parameters, but for `config`, are `Annotated[int|float|bool|str|Path, help]`."""

        def register(function: VerbFunction) -> VerbFunction:
            signature = inspect.signature(function, eval_str=True).parameters
            parameters = [_describe(parameter) for name, parameter in signature.items() if name != "config"]
            self._verbs[function.__name__] = _Verb(function, example, parameters, "config" in signature)
            return function

        return register

    def main(self, argv: Sequence[str] | None = None) -> int:
        """Runs `argv`, the words after the program's name, and returns the exit status."""
        words = list(sys.argv[1:] if argv is None else argv)
        if not words or words[0] in ("-h", "--help", "help"):
            print(self._overview())
            return 0
        if words[0] not in self._verbs:
            print(f"{self._name}: unknown verb {words[0]!r}\n\n{self._overview()}", file=sys.stderr)
            return 2
        verb = self._verbs[words[0]]
        if {"-h", "--help"} & set(words):
            print(self._help(words[0]))
            return 0
        try:
            arguments = self._parse(verb, words)
            enable_compilation_cache()
            verb.function(**arguments)
        except (InputError, OSError) as error:
            print(f"{self._name} {words[0]}: {error}", file=sys.stderr)
            return 1
        return 0

    def _parse(self, verb: _Verb, words: list[str]) -> dict[str, Any]:
        from ml_collections import config_flags

        values = flags.FlagValues()
        options = [parameter for parameter in verb.parameters if not parameter.positional]
        positionals = [parameter for parameter in verb.parameters if parameter.positional]
        for option in options:
            default = str(option.default) if isinstance(option.default, Path) else option.default
            _DEFINE_BY_TYPE[option.kind](option.name, default, option.help, flag_values=values)
        # ml_collections wants the file before its overrides; users should not have to know.
        words = [words[0], *sorted(words[1:], key=lambda word: not word.startswith("--config="))]
        try:
            if verb.takes_config:
                config_flags.DEFINE_config_file("config", str(self._default_config), flag_values=values, sys_argv=words)
            given = values(words)[1:]
            arguments = {"config": values.config.copy_and_resolve_references()} if verb.takes_config else {}
        except (KeyError, AttributeError) as error:
            raise InputError(f"there is no such setting: {error.args[0]}; see {self._default_config}") from error
        except (flags.Error, SyntaxError) as error:
            first, *rest = str(error).strip().splitlines()  # An error in a config file comes with its traceback.
            raise InputError(f"{' '.join([first, *rest[-1:]])}; see --help") from error
        if verb.takes_config and not 0 <= arguments["config"].get("seed", 0) < 2**32:
            raise InputError("config.seed must be from 0 to 2^32 - 1")
        if len(given) > len(positionals):
            raise InputError(f"unexpected argument {given[len(positionals)]!r}; see --help")
        supplied: dict[str, Any] = {parameter.name: word for parameter, word in zip(positionals, given, strict=False)}
        supplied |= {option.name: values[option.name].value for option in options}
        for parameter in verb.parameters:
            arguments[parameter.name] = parameter.convert(supplied.get(parameter.name, parameter.default))
            if parameter.required and arguments[parameter.name] is None:
                raise InputError(f"{parameter.usage()} is required: {parameter.help}")
        return arguments

    def _overview(self) -> str:
        rows = [f"  {name:<10} {verb.description.splitlines()[0]}" for name, verb in self._verbs.items()]
        return "\n".join([self._summary, "", f"Usage: {self._name} VERB [--help] ...", "", *rows])

    def _help(self, name: str) -> str:
        verb = self._verbs[name]
        usage = " ".join([self._name, name, *(p.usage() for p in verb.parameters if p.positional), "[flags]"])
        rows = [(p.usage(), p.help + (" (required)" if p.required else "")) for p in verb.parameters]
        if verb.takes_config:
            rows.append(("--config=FILE[:variant]", f"settings; the defaults are in {self._default_config}"))
            rows.append(("--config.a.b=value", "overrides one setting"))
        width = max((len(left) for left, _ in rows), default=0)
        table = "\n".join(f"  {left:<{width}}  {right}" for left, right in rows)
        return f"{verb.description}\n\nUsage: {usage}\n\n{table}\n\nExample:\n  {verb.example}"
