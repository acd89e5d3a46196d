"""Muster reads the .bin/.idx files that megatron-core writes."""

import importlib
import importlib.util
import logging
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import pytest
import torch
from data_probe import corpus_tokens


@pytest.fixture(scope="module")
def indexed() -> Iterator[Any]:
    """Megatron's indexed_dataset module, without the package's start-up code, which imports GPU libraries."""
    package = importlib.util.find_spec("megatron")
    if package is None:
        pytest.skip("megatron-core is not installed; see requirements-no-deps.txt")
    core = ModuleType("megatron.core")
    core.__path__ = [str(Path(folder) / "core") for folder in package.submodule_search_locations or []]
    utils = SimpleNamespace(log_single_rank=logging.Logger.log)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "megatron.core", core)
        patch.setitem(sys.modules, "megatron.core.utils", utils)
        yield importlib.import_module("megatron.core.datasets.indexed_dataset")


def write(indexed: Any, prefix: Path, dtype: Any, documents: list[list[list[int]]], multimodal: bool = False) -> None:
    builder = indexed.IndexedDatasetBuilder(f"{prefix}.bin", dtype=dtype, multimodal=multimodal)
    for document in documents:
        for sentence in document:
            builder.add_item(torch.tensor(sentence))
        builder.end_document()
    builder.finalize(f"{prefix}.idx")


@pytest.mark.parametrize(
    ("dtype", "highest"),
    [
        (np.uint8, 255),
        (np.int8, 127),
        (np.int16, 32767),
        (np.uint16, 65535),
        (np.int32, 70000),
        (np.int64, 70000),
        (np.float32, 70000),
        (np.float64, 70000),
    ],
)
def test_every_element_type(indexed: Any, tmp_path: Path, dtype: Any, highest: int) -> None:
    random = np.random.default_rng(1)
    documents = [[random.integers(highest, size=size).tolist() for size in (i % 7, 3)] for i in range(100)]
    documents.append([[highest]])
    write(indexed, tmp_path / "corpus", dtype, documents)
    expected = [token for document in documents for sentence in document for token in sentence]
    assert corpus_tokens({"eval": [tmp_path / "corpus"], "seq_len": 17}) == expected


def test_merged_and_multimodal_files_in_a_folder(indexed: Any, tmp_path: Path) -> None:
    folder = tmp_path / "data"
    folder.mkdir()
    write(indexed, tmp_path / "first", np.uint16, [[[1, 2], [3]]])
    write(indexed, tmp_path / "second", np.uint16, [[[4]], [[5, 6]]])
    merged = indexed.IndexedDatasetBuilder(str(folder / "a.bin"), dtype=np.uint16)
    merged.add_index(str(tmp_path / "first"))
    merged.add_index(str(tmp_path / "second"))
    merged.finalize(str(folder / "a.idx"))
    write(indexed, folder / "b", np.int32, [[[7], [70000]]], multimodal=True)
    assert corpus_tokens({"eval": [folder], "seq_len": 4}) == [1, 2, 3, 4, 5, 6, 7, 70000]
