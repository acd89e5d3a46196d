"""Published models for tests. Files are asked for by name, since a mirror of the hub may not list a model's folder."""

from pathlib import Path

import huggingface_hub
import pytest

TOKENIZER_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json")
MODEL_FILES = (*TOKENIZER_FILES, "generation_config.json", "model.safetensors")


def download(model: str, files: tuple[str, ...] = MODEL_FILES) -> Path:
    """The folder that holds them. Skips the test where they cannot be had."""
    try:
        paths = [huggingface_hub.hf_hub_download(model, file) for file in files]
    except Exception as error:  # The hub's client and its HTTP library share no narrower class.
        pytest.skip(f"cannot download {model}: {error}")
    return Path(paths[0]).parent
