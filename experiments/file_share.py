"""Runs one streaming verb, and prints the share of its CPU time that went to reading and writing files.

    /usr/bin/time python -m experiments.file_share gammatpc predict voxels.h5 --out=heads.csv

Reading includes the checks of what was read. It needs a single device, so that nothing else runs meanwhile.
"""

import collections
import contextlib
import importlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

_PACKAGES = {"gammatpc": "gammatpc_jax", "acts-nav": "acts_nav_jax"}
_READERS = ("track_chunks", "voxel_chunks", "particle_chunks")
_WRITERS = ("tracks_writer", "voxels_writer", "heads_writer")
_spent_s: dict[str, float] = collections.defaultdict(float)


@contextlib.contextmanager
def _counted(name: str) -> Iterator[None]:
    before_s = time.process_time()
    yield
    _spent_s[name] += time.process_time() - before_s


def _timed_reader(reader: Callable[..., Iterator[Any]]) -> Callable[..., Iterator[Any]]:
    def timed(*arguments: Any) -> Iterator[Any]:
        chunks = reader(*arguments)
        return iter(_counted("reading")(lambda: next(chunks, None)), None)

    return timed


def _timed_writer(writer: Callable[..., Any]) -> Callable[..., Any]:
    @contextlib.contextmanager
    def timed(*arguments: Any, **options: Any) -> Iterator[Any]:
        with contextlib.ExitStack() as stack:
            yield _counted("writing")(stack.enter_context(writer(*arguments, **options)))
            _counted("writing")(stack.close)()

    return timed


def main(command: str, *words: str) -> int:
    streaming, verbs = (importlib.import_module(f"{_PACKAGES[command]}.{name}") for name in ("streaming", "cli.verbs"))
    for name in set(_READERS + _WRITERS) & set(vars(streaming)):
        setattr(streaming, name, (_timed_reader if name in _READERS else _timed_writer)(getattr(streaming, name)))
    status = verbs.command.main(list(words))
    print(", ".join(f"{name} {seconds / time.process_time():.0%}" for name, seconds in _spent_s.items()))
    return status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
