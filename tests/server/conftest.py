import pytest

from support.oracle import Oracle
from support.serving import served


@pytest.fixture(scope="session")
def real(real_repository):
    with served(real_repository) as server:
        yield server


@pytest.fixture(scope="session")
def starter(starter_repository):
    with served(starter_repository) as server:
        yield server


@pytest.fixture(scope="session")
def small(words_repository, eyes_repository):
    """words and eyes, the tiny random models."""
    with served(words_repository, eyes_repository) as server:
        yield server


@pytest.fixture(scope="session")
def oracle():
    """GPT-2 for text alone, and BLIP-2 holding starter's weights for a picture."""
    return Oracle("starter")


@pytest.fixture(scope="session")
def small_oracle(tiny_bridge):
    return Oracle(tiny_bridge)
