from pathlib import Path
from typing import Annotated

import pytest

from trackjax.commands import Command
from trackjax.errors import InputError

CONFIG = """
from ml_collections import ConfigDict
def get_config(variant=""):
    return ConfigDict({"a": {"b": 2.0 if variant == "big" else 1.0, "c": 5}})
"""


@pytest.fixture
def program(tmp_path):
    (tmp_path / "config.py").write_text(CONFIG)
    command, calls = Command("demo", "A demo.", default_config=tmp_path / "config.py"), []

    @command.verb(example="demo copy a --out=b")
    def copy(
        source: Annotated[Path, "what to read"],
        *,
        config,
        out: Annotated[Path, "what to write"],
        times: Annotated[int | None, "how often"] = None,
    ):
        """Copies."""
        if times == 0:
            raise InputError("no copies")
        calls.append((source, out, times, config.to_dict()))

    return command, calls


def test_arguments_flags_and_config_reach_the_verb(program, tmp_path):
    command, calls = program
    assert command.main(["copy", "--out=b", "a", "--config.a.c=7"]) == 0
    assert (
        command.main(["copy", "a", "--out=b", "--times=3", "--config.a.c=6", f"--config={tmp_path}/config.py:big"]) == 0
    )
    assert calls == [
        (Path("a"), Path("b"), None, {"a": {"b": 1.0, "c": 7}}),
        (Path("a"), Path("b"), 3, {"a": {"b": 2.0, "c": 6}}),
    ]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("paste", "unknown verb 'paste'"),
        ("copy a", "--out is required"),
        ("copy --out=b", "SOURCE is required"),
        ("copy a z --out=b", "unexpected argument 'z'"),
        ("copy a --out=b --timez=1", "timez"),
        ("copy a --out=b --times=x", "times"),
        ("copy a --out=b --times=0", "no copies"),
        ("copy a --out=b --config.a.typo=1", "typo"),
        ("copy a --out=b --config=absent.py", "absent.py"),
    ],
)
def test_a_bad_call_fails_with_its_cause(program, capsys, words, message):
    command, calls = program
    assert command.main(words.split()) != 0
    assert message in capsys.readouterr().err
    assert not calls


def test_help_shows_flags_and_an_example(program, capsys):
    assert program[0].main(["copy", "--help"]) == 0
    text = capsys.readouterr().out
    assert "how often" in text and "demo copy a --out=b" in text
