import pytest

import acts_nav_jax as nav


@pytest.fixture(scope="session")
def shipped():
    return nav.load_navigator()


@pytest.fixture(scope="session")
def acts_files(reference):
    return reference / "acts"
