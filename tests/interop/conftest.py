"""Fixtures for comparing the built programs with outside tools."""

from pathlib import Path

import pytest
import torch
from harness import DEADLINE_SECONDS, Trainer

from tests.cluster.cli import Muster
from tests.cluster.cluster import private_environment

torch.set_num_threads(1)


@pytest.fixture(scope="session")
def muster(tmp_path_factory: pytest.TempPathFactory) -> Muster:
    return Muster(private_environment(tmp_path_factory.mktemp("muster")), deadline_seconds=DEADLINE_SECONDS)


@pytest.fixture
def trainer(muster: Muster, tmp_path: Path) -> Trainer:
    return Trainer(muster, tmp_path)
