"""Runs that end badly. Each is a fork of a process that has imported JAX but not started it, which saves seconds."""

import os
import resource
import signal
import sys
from pathlib import Path

import numpy as np

from tests.core.regression import fit, short_settings
from trackjax import commands, files, tables
from trackjax.errors import InputError

CHANGES_TO_FILES = ("os.mkdir", "os.rename", "os.remove", "os.rmdir", "open")


def in_fork(function, *arguments):
    """Returns the exit status."""
    if not (child := os.fork()):
        try:
            commands.enable_compilation_cache()
            function(*arguments)
        except InputError as error:
            print(error, flush=True)
            os._exit(1)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def killed_at(workdir, moment):
    """Dies just before its change to the files of number `moment`, be it ours or Orbax's."""
    moments = iter(range(10**6))

    def count(event, arguments):
        name = str(arguments[0]) if event in CHANGES_TO_FILES else ""
        is_ours = name.startswith(str(workdir)) or (event in ("os.remove", "os.rmdir") and "/" not in name)
        is_reading = event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if is_ours and not is_reading and next(moments) == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(count)
    fit(workdir, short_settings())


def kill_at_every(stride, folder):
    moment = 1
    while (status := in_fork(killed_at, Path(folder, str(moment)), moment)) == -signal.SIGKILL:
        moment += int(stride)
    assert status == 0


def limit_files_to(size_bytes):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, size_bytes))


def fill_disk(folder):
    def train(size_bytes):
        fit(
            Path(folder, str(size_bytes)),
            short_settings(),
            on_step=lambda step: step == 5 and limit_files_to(size_bytes),
        )

    def overwrite(write):
        write(np.arange(3))
        limit_files_to(10_000)
        write(np.arange(10**5))

    statuses = [
        in_fork(train, 0),
        in_fork(train, 600),  # Lets the first of a checkpoint's files through.
        in_fork(overwrite, lambda x: files.write_arrays(Path(folder, "out", "a.h5"), {"x": x}, kind="x", version=1)),
        in_fork(overwrite, lambda x: tables.write_table(Path(folder, "out", "a.csv"), {"x": x})),
    ]
    assert statuses == [1] * 4, statuses
