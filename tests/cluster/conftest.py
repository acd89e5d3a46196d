from collections.abc import Iterator
from pathlib import Path

import pytest

from .cli import Muster
from .cluster import Cluster, private_environment
from .undisturbed import Undisturbed


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory: pytest.TempPathFactory) -> Undisturbed:
    return Undisturbed(tmp_path_factory.mktemp("undisturbed"))


@pytest.fixture
def cluster(tmp_path: Path) -> Iterator[Cluster]:
    """With no worker yet."""
    with Cluster(tmp_path) as cluster:
        yield cluster


@pytest.fixture
def muster(tmp_path: Path) -> Muster:
    """For the commands that need no cluster."""
    return Muster(private_environment(tmp_path))
