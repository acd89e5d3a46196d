"""The store of a script that runs outside Muster: FOLDER/step-N, which counts once it has every rank's file."""

import mmap
import os
import re
from pathlib import Path

import torch

from .layout import Index, data_file
from .store import Source, Status, Terms

METADATA_FILE = ".metadata"
KEPT_CHECKPOINTS = 3
OWN_FILE = re.compile(r"(__\d+_0\.distcp|\.metadata)(\.partial)?")
# Tells these checkpoints from others in the folder.
MARKER_FILE = ".muster-state"


def publish(file: Path, content: memoryview) -> None:
    draft = file.with_name(file.name + ".partial")
    with draft.open("wb") as out:
        out.write(content)
        out.flush()
        os.fsync(out.fileno())
    draft.replace(file)


def is_whole(checkpoint: Path) -> bool:
    if not (checkpoint / METADATA_FILE).exists():
        return False
    ranks = Index.parse((checkpoint / METADATA_FILE).read_bytes()).ranks
    return all((checkpoint / data_file(rank)).exists() for rank in range(ranks))


def remove(checkpoint: Path) -> None:
    """Whatever else the script has put there stays."""
    for file in sorted(checkpoint.iterdir()):
        if OWN_FILE.fullmatch(file.name):
            file.unlink()
    (checkpoint / MARKER_FILE).unlink()
    if not any(checkpoint.iterdir()):
        checkpoint.rmdir()


class FolderStore:
    def __init__(self, folder: Path, every: int, rank: int) -> None:
        self._folder, self._every, self._rank = folder.absolute(), every, rank
        self.place = str(self._folder)
        self._status = Status()

    def _path(self, step: int) -> Path:
        return self._folder / f"step-{step:08}"

    def _steps(self) -> list[int]:
        names = (marker.parent.name for marker in self._folder.glob(f"step-*/{MARKER_FILE}"))
        return sorted((int(name[5:]) for name in names if re.fullmatch(r"step-\d{8,}", name)), reverse=True)

    def open(self) -> Terms:
        sources = []
        for step in self._steps() if self._rank == 0 else []:
            if is_whole(self._path(step)):
                sources.append(Source("checkpoint", 0, step))
            else:
                # Its files must not mix with those of this attempt.
                remove(self._path(step))
        return Terms(sources, True, sources[0].step if sources else 0, self._every, 0, 0)

    def fetch(self, source: Source, rank: int) -> tuple[torch.Tensor, bytes]:
        with (self._path(source.step) / data_file(rank)).open("rb") as file:
            data = torch.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), dtype=torch.uint8)
        return data, (self._path(source.step) / METADATA_FILE).read_bytes() if rank == 0 else b""

    def restored(self, source: Source) -> None:
        pass

    def status(self) -> Status:
        return self._status

    def prepare(self, size: int) -> None:
        pass

    def borrow(self, size: int) -> mmap.mmap:
        self._buffer = mmap.mmap(-1, size)
        return self._buffer

    def keep(self, step: int, data_bytes: int, metadata_bytes: int, checkpoint: bool) -> None:
        folder = self._path(step)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / MARKER_FILE).touch()
        content = memoryview(self._buffer)
        del self._buffer
        publish(folder / data_file(self._rank), content[:data_bytes])
        self._status = Status(held_step=step, written_step=step)
        if self._rank == 0:
            publish(folder / METADATA_FILE, content[data_bytes:][:metadata_bytes])
            # All ranks wrote the earlier ones before they came to this step.
            for old in self._steps()[KEPT_CHECKPOINTS:]:
                remove(self._path(old))

    def tell(self, **request: object) -> None:
        pass
