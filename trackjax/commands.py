"""Turns typed functions into the verbs of an absl program.

A verb's positional parameters are its arguments, its keyword-only parameters are its flags, and one named `config`
receives `--config=FILE[:variant]` with its `--config.a.b=value` overrides; `config_file` receives where that came from.
Nothing here imports JAX until a verb runs, which keeps `--help` fast; verbs import what they need in their bodies for
the same reason.
"""

import contextlib
import dataclasses
import inspect
import os
import sys
import tempfile
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import platformdirs
from absl import flags

from trackjax import hosts
from trackjax.errors import InputError

VerbFunction = TypeVar("VerbFunction", bound=Callable[..., None])

_NOT_FLAGS = ("config", "config_file")
_ON_ALL_HOSTS = ("run", "train")  # Each task of a job does any other verb on its own.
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
        return f"--{self.name}" if self.default is None or self.default is False else f"--{self.name}={self.default}"

    def convert(self, value: Any) -> Any:
        return None if value is None else self.kind(value)


@dataclasses.dataclass(frozen=True)
class _Verb:
    function: Callable[..., None]
    example: str
    parameters: list[_Parameter]
    one_cpu_thread: bool

    def takes(self, name: str) -> bool:
        return name in inspect.signature(self.function).parameters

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
    folder = os.environ.get("JAX_COMPILATION_CACHE_DIR", str(platformdirs.user_cache_path("trackjax")))
    for name, value in {"jax_compilation_cache_dir": folder, "jax_persistent_cache_min_compile_time_secs": 0.0}.items():
        if "jax" in sys.modules:
            sys.modules["jax"].config.update(name, value)
        else:  # JAX reads these when it is imported, which some verbs never do.
            os.environ[name.upper()] = str(value)


@contextlib.contextmanager
def _on_this_host(arguments: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Joins the other hosts, if any. All but the first are silent, and get a private workdir that is thrown away."""
    hosts.join()
    if hosts.is_first():
        yield arguments
        return
    with tempfile.TemporaryDirectory() as private, contextlib.redirect_stdout(None):
        yield arguments | {"workdir": Path(private)}


def _read_config(values: flags.FlagValues, verb: _Verb) -> dict[str, Any]:
    from trackjax.config_files import ConfigFile

    config = values.config.copy_and_resolve_references()
    if not 0 <= config.get("seed", 0) < 2**32:
        raise InputError("config.seed must be from 0 to 2^32 - 1")
    flag: Any = values["config"]
    source = ConfigFile(flag.config_filename, frozenset(flag.override_values))
    return {"config": config} | ({"config_file": source} if verb.takes("config_file") else {})


class Command:
    """A program of several verbs, such as `gammatpc`."""

    def __init__(self, name: str, summary: str, *, default_config: Path) -> None:
        """`default_config` is the file whose `get_config` holds the package's commented defaults."""
        self.name, self._summary, self._default_config = name, summary, default_config
        self._verbs: dict[str, _Verb] = {}

    def verb(self, *, example: str, one_cpu_thread: bool = False) -> Callable[[VerbFunction], VerbFunction]:
        """Registers a function whose parameters, but for `config`, are `Annotated[int|float|bool|str|Path, help]`.

        `one_cpu_thread` suits a verb that runs small loops and trains nothing; see `devices.use_one_cpu_thread`.
        """

        def register(function: VerbFunction) -> VerbFunction:
            signature = inspect.signature(function, eval_str=True).parameters
            parameters = [_describe(parameter) for name, parameter in signature.items() if name not in _NOT_FLAGS]
            self._verbs[function.__name__] = _Verb(function, example, parameters, one_cpu_thread)
            return function

        return register

    def main(self, argv: Sequence[str] | None = None) -> int:
        """Runs `argv`, the words after the program's name, and returns the exit status."""
        words = list(sys.argv[1:] if argv is None else argv)
        if not words or words[0] in ("-h", "--help", "help"):
            print(self._overview())
            return 0
        if words[0] not in self._verbs:
            print(f"{self.name}: unknown verb {words[0]!r}\n\n{self._overview()}", file=sys.stderr)
            return 2
        verb = self._verbs[words[0]]
        if {"-h", "--help"} & set(words):
            print(self._help(words[0]))
            return 0
        try:
            arguments = self._parse(verb, words)
            enable_compilation_cache()
            if verb.one_cpu_thread:
                from trackjax import devices

                devices.use_one_cpu_thread()
            with _on_this_host(arguments) if words[0] in _ON_ALL_HOSTS else contextlib.nullcontext(arguments) as given:
                self.call(words[0], **given)
        except (InputError, OSError) as error:
            print(f"{self.name} {words[0]}: {error}", file=sys.stderr)
            return 1
        return 0

    def call(self, name: str, /, *arguments: Any, defaults: Mapping[str, Any] | None = None, **given: Any) -> None:
        """Runs a verb in this process. It gets those of the `defaults` that it takes and is not given."""
        from trackjax import workdirs

        if name not in self._verbs:
            raise InputError(f"{self.name} has no verb {name!r}; it has {', '.join(self._verbs)}")
        verb = self._verbs[name]
        given = {key: value for key, value in (defaults or {}).items() if verb.takes(key)} | given
        try:
            named = inspect.signature(verb.function).bind(*arguments, **given).arguments
        except TypeError as error:
            raise InputError(f"{self.name} {name}: {error}") from error
        named |= {p.name: p.convert(named[p.name]) for p in verb.parameters if p.name in named}
        with workdirs.keeping_locks():  # A run goes on writing to its folder after the training.
            verb.function(**named)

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
            if verb.takes("config"):
                config_flags.DEFINE_config_file("config", str(self._default_config), flag_values=values, sys_argv=words)
            given = values(words)[1:]
            arguments = _read_config(values, verb) if verb.takes("config") else {}
        except (KeyError, AttributeError) as error:
            raise InputError(f"there is no such setting: {error.args[0]}; see {self._default_config}") from error
        except (flags.Error, SyntaxError) as error:
            first, *rest = str(error).strip().splitlines()  # An error in a config file comes with its traceback.
            raise InputError(f"{' '.join([first, *rest[-1:]])}; see --help") from error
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
        return "\n".join([self._summary, "", f"Usage: {self.name} VERB [--help] ...", "", *rows])

    def _help(self, name: str) -> str:
        verb = self._verbs[name]
        usage = " ".join([self.name, name, *(p.usage() for p in verb.parameters if p.positional), "[flags]"])
        rows = [(p.usage(), p.help + (" (required)" if p.required else "")) for p in verb.parameters]
        if verb.takes("config"):
            rows.append(("--config=FILE[:variant]", f"settings; the defaults are in {self._default_config}"))
            rows.append(("--config.a.b=value", "overrides one setting"))
        width = max((len(left) for left, _ in rows), default=0)
        table = "\n".join(f"  {left:<{width}}  {right}" for left, right in rows)
        return f"{verb.description}\n\nUsage: {usage}\n\n{table}\n\nExample:\n  {verb.example}"
