"""Fixtures for comparing the built programs with outside tools."""

from pathlib import Path

import pytest
import torch
from harness import Muster, Trainer

torch.set_num_threads(1)


@pytest.fixture(scope="session")
def muster(tmp_path_factory: pytest.TempPathFactory) -> Muster:
    """Call it with a command's arguments to get the parsed --json output."""
    return Muster(cache_dir=tmp_path_factory.mktemp("cache"))


@pytest.fixture
def trainer(muster: Muster, tmp_path: Path) -> Trainer:
    return Trainer(muster, tmp_path)
