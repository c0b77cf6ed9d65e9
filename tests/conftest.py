import os
from pathlib import Path

import hypothesis
import pytest

from trackjax import commands

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(tmp_path_factory):
    """Keeps the tests out of the user's cache folder."""
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(tmp_path_factory.mktemp("compiled")))
    commands.enable_compilation_cache()


@pytest.fixture(scope="session")
def reference():
    """The folder of other programs' output."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "reference"
    if not folder.is_dir():
        pytest.skip("needs the Geant4, PENELOPE and ACTS output in ../shared/reference")
    return folder
