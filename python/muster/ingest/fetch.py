"""`muster-ingest fetch KIND URL MIRROR` makes a folder of MIRROR stand for an hf:// name, and prints its path there.

A mirror holds hf://OWNER/NAME@COMMIT/FILE as OWNER/NAME@COMMIT/FILE, which is a link into a cache of huggingface_hub.
A commit never changes, so what a mirror already has is used with no request, and without importing that library.
common/formats/hub_names.h is the other side. On failure the last line of the output is the reason.
"""

import argparse
import ctypes
import errno
import fnmatch
import hashlib
import json
import os
import re
import signal
import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn
from urllib.parse import unquote

from muster.ingest.fetch_errors import FetchError, RefusedError, UnreachableError

if TYPE_CHECKING:
    from muster.ingest.hub_client import HubClient

NAME = re.compile(r"hf://(datasets/)?([^/@]+/[^/@]+)(?:@(refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(.+))?")
COMMIT = re.compile(r"[0-9a-f]{40}")
TOKENIZER_MODELS = ("tokenizer.json", "tokenizer.model", "spiece.model", "sentencepiece.model")
DESCRIPTIONS = (
    *TOKENIZER_MODELS,
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
    *("chat_template.json", "additional_chat_templates/*.jinja", "config.json", "generation_config.json"),
)
WEIGHTS_INDEX = "model.safetensors.index.json"
TOKEN_FILE_ENDINGS = (".bin", ".idx")
LARGEST_DATA_FILE_CHECKED_WHOLE = 1 << 20
# So that a check can try some rows.
LARGEST_FIRST_FILE_CHECKED_WHOLE = 64 << 20
START_BYTES = 64 << 10
LONGEST_SAFETENSORS_HEADER = 100 << 20
REQUESTS_IN_FLIGHT = 8
REFUSED_STATUS, NO_ROOM_STATUS, UNREACHABLE_STATUS = 2, 3, 4
PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Name:
    dataset: bool
    repo: str
    revision: str
    # A file, a folder or a glob within the repository. Empty for all of it.
    path: str

    @classmethod
    def parse(cls, url: str) -> "Name":
        if (parts := NAME.fullmatch(url)) is None:
            raise RefusedError(f"{url} must be like hf://OWNER/NAME or hf://datasets/OWNER/NAME/FILE")
        return cls(bool(parts[1]), parts[2], unquote(parts[3] or "main"), parts[4] or "")

    @property
    def root(self) -> str:
        return f"{'datasets/' if self.dataset else ''}{self.repo}@{self.revision}"


def matches(pattern: Sequence[str], file: Sequence[str]) -> bool:
    """As data is found on a disk: a pattern may end at a folder, and only a name that is spelled out may be hidden."""
    if not file:
        return not pattern
    if pattern and pattern[0] == file[0]:
        return matches(pattern[1:], file[1:])
    spans_folders = bool(pattern) and pattern[0] == "**"
    if spans_folders and matches(pattern[1:], file):
        return True
    if file[0].startswith("."):
        return False
    if not pattern or spans_folders:
        return matches(pattern, file[1:])
    return fnmatch.fnmatchcase(file[0], pattern[0]) and matches(pattern[1:], file[1:])


def some_of(files: Iterable[str]) -> str:
    shown = sorted(file for file in files if not file.startswith(".") and file != "README.md")
    return ", ".join(shown[:5]) + (f" and {len(shown) - 5} more" if len(shown) > 5 else "") or "no files"


def publish(path: Path, make: Callable[[Path], object]) -> None:
    """Other processes may be making the same file, or reading it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{os.urandom(8).hex()}")
    try:
        make(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


class Fetch:
    def __init__(self, flags: argparse.Namespace) -> None:
        self._flags = flags
        self._mirror = Path(flags.mirror).absolute()
        self._name = Name.parse(flags.url)
        if not COMMIT.fullmatch(self._name.revision):
            self._name = replace(self._name, revision=self._hub.resolve(self._name.revision))
        self._root = self._mirror / self._name.root
        # Set while the files that are known are only those that a cache happens to hold.
        self._outage: FetchError | None = None
        self._sizes = self._list()

    def run(self) -> Path:
        {"weights": self._weights, "tokenizer": self._tokenizer, "data": self._data}[self._flags.kind]()
        return self._root / self._name.path

    @cached_property
    def _hub(self) -> "HubClient":
        from muster.ingest.hub_client import HubClient

        # No owner's name starts with a dot.
        cache = self._mirror / ".cache" if self._flags.own_cache else None
        return HubClient(self._name.repo, self._name.dataset, cache, self._flags.guest)

    def _list(self) -> dict[str, int]:
        """Of a data set, which may have very many files, only those below the folder that the name spells out."""
        folder = re.split(r"[*?\[]", self._name.path)[0].rpartition("/")[0] if self._name.dataset else ""
        record = self._mirror / ".lists" / hashlib.sha256(f"{self._name.root}/{folder}".encode()).hexdigest()
        try:
            return dict(json.loads(record.read_text()))
        except (FileNotFoundError, ValueError):
            sizes, self._outage = self._hub.list_files(self._name.revision, folder)
        sizes = {file: size for file, size in sizes.items() if not {"", ".", ".."} & set(file.split("/"))}
        if self._outage is None:
            publish(record, lambda draft: draft.write_text(json.dumps(sizes)))
        return sizes

    def _lacks(self, what: str) -> NoReturn:
        raise self._outage or RefusedError(f"hf://{self._name.root} has {what}")

    def _among(self, folder: str, patterns: Iterable[str]) -> list[str]:
        wanted = [Path(folder, pattern).parts for pattern in patterns]
        return [file for file in self._sizes if any(matches(parts, file.split("/")) for parts in wanted)]

    def _descriptions(self, folder: str) -> list[str]:
        # Those two repeat what a tokenizer.json holds.
        old_files = () if self._among(folder, ["tokenizer.json"]) else ("vocab.json", "merges.txt")
        return self._among(folder, (*DESCRIPTIONS, *old_files))

    def _tokenizer(self) -> None:
        path = self._name.path
        if path in self._sizes:
            return self._whole([path, *self._descriptions(path.rpartition("/")[0])])
        if not self._among(path, TOKENIZER_MODELS):
            self._lacks(f"no {Path(path, 'tokenizer.json')} or tokenizer.model; name a repository that has one")
        self._whole(self._descriptions(path))

    def _weights(self) -> None:
        folder = self._name.path
        if not self._among(folder, ["config.json", "adapter_config.json"]):
            self._lacks(f"no {Path(folder, 'config.json')}, so it is no model in transformers' format")
        tensors = self._among(folder, ["model.safetensors"])
        index = [] if tensors else self._among(folder, [WEIGHTS_INDEX])
        tensors += self._among(folder, ["adapter_model.safetensors"])
        if not tensors and not index:
            self._lacks("no weights in safetensors; load it in transformers, and give the folder of save_pretrained")
        self._whole(
            [*self._descriptions(folder), *self._among(folder, ["adapter_config.json", "merged_config.json"]), *index]
        )
        if index:
            try:
                shards = set(json.loads((self._root / index[0]).read_bytes())["weight_map"].values())
                tensors += sorted(str(Path(folder, shard)) for shard in shards)
            except (ValueError, LookupError, TypeError, AttributeError):
                self._lacks(f"a {WEIGHTS_INDEX} with no sound weight_map")
        if absent := [file for file in tensors if file not in self._sizes]:
            self._lacks(f"no {some_of(absent)}, though its {WEIGHTS_INDEX} lists that")
        self._large(tensors)

    def _data(self) -> None:
        path = self._name.path
        if not path:
            # It would mix the splits.
            raise RefusedError(f"add the files to use, or a glob, to {self._flags.url}/; it has {some_of(self._sizes)}")
        files = set(self._among("", [path, *(path + ending for ending in TOKEN_FILE_ENDINGS)]))
        token_files = {file[:-4] for file in files if file.endswith(TOKEN_FILE_ENDINGS)}
        files |= {stem + ending for stem in token_files for ending in TOKEN_FILE_ENDINGS} & self._sizes.keys()
        # A cache cannot tell whether it has all that a glob matches.
        if not files or (self._outage and path not in files):
            self._lacks(f"nothing that matches {path}" + (f"; it has {some_of(self._sizes)}" if self._sizes else ""))
        small = {file for file in files if self._sizes[file] <= LARGEST_DATA_FILE_CHECKED_WHOLE}
        if files - small and self._sizes[first := min(files - small)] <= LARGEST_FIRST_FILE_CHECKED_WHOLE:
            small.add(first)
        self._whole(small)
        self._large(sorted(files - small))

    def _whole(self, files: Iterable[str]) -> None:
        links = {file: self._root / file for file in files}
        self._link(sorted(file for file, link in links.items() if not (link.is_symlink() and link.exists())))

    def _link(self, files: Sequence[str]) -> None:
        if not files:
            return
        commit = self._name.revision
        new_bytes = sum(self._sizes[file] for file in files if not self._hub.cached(commit, file))
        if new_bytes and not self._flags.for_check:
            print(f"Downloading {-(-new_bytes // 10**6):,} MB of hf://{self._name.root}", file=sys.stderr, flush=True)
        for file in files:
            blob, link = self._hub.download(commit, file).resolve(), self._root / file
            if file.endswith(TOKEN_FILE_ENDINGS) and blob.stat().st_uid == os.geteuid():
                # A run knows a token file by its size and time, which must be the same on every node.
                os.utime(blob, (blob.stat().st_atime, 0))
            # An engine may reach its mirror by another path.
            inside = blob.is_relative_to(self._mirror.resolve())
            target = os.path.relpath(blob, link.parent.resolve()) if inside else blob
            publish(link, lambda draft: draft.symlink_to(target))  # noqa: B023

    def _large(self, files: Sequence[str]) -> None:
        if not self._flags.for_check:
            return self._whole(files)
        if all((self._root / file).exists() for file in files):
            return
        # All or none, since a check that compares two tensors must see both or neither.
        if all(self._hub.cached(self._name.revision, file) for file in files):
            return self._link(files)
        pool = ThreadPoolExecutor(REQUESTS_IN_FLIGHT)
        try:
            list(pool.map(self._start_only, files))
        finally:
            pool.shutdown(cancel_futures=True)

    def _start_only(self, file: str) -> None:
        """The file gets its size, and as much of its start as a check reads."""
        has_header = file.endswith((".safetensors", *TOKEN_FILE_ENDINGS))
        start = self._hub.read_start(self._name.revision, file, START_BYTES) if has_header else b""
        header_bytes = 8 + int.from_bytes(start[:8], "little")
        if file.endswith(".safetensors") and header_bytes <= LONGEST_SAFETENSORS_HEADER:
            if header_bytes > len(start):
                start = self._hub.read_start(self._name.revision, file, header_bytes)
            start = start[:header_bytes]

        def write_start(draft: Path) -> None:
            draft.write_bytes(start)
            os.truncate(draft, self._sizes[file])

        publish(self._root / file, write_start)


def interrupt_once(*_: object) -> NoReturn:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    raise KeyboardInterrupt


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="muster-ingest fetch")
    parser.add_argument("kind", choices=("weights", "tokenizer", "data"))
    parser.add_argument("url")
    parser.add_argument("mirror")
    parser.add_argument("--for-check", action="store_true", help="tensors and large data files get only their start")
    parser.add_argument("--own-cache", action="store_true", help="downloads into the mirror, not the account's cache")
    parser.add_argument("--guest", action="store_true", help="uses neither the account's login nor, online, its cache")
    flags = parser.parse_args(arguments)
    # An interrupt, unlike a kill, lets a download remove its unfinished file. One comes when the caller ends, too.
    signal.signal(signal.SIGINT, interrupt_once)
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGINT)
    if flags.own_cache:
        # The job may run as another account. The folder above the mirror keeps everyone else out.
        os.umask(0o022)
        os.environ["HF_XET_CACHE"] = str(Path(flags.mirror, ".xet"))
    try:
        status, answer = 0, str(Fetch(flags).run())
    except FetchError as error:
        status, answer = UNREACHABLE_STATUS if isinstance(error, UnreachableError) else REFUSED_STATUS, str(error)
    except OSError as error:
        status = NO_ROOM_STATUS if error.errno in (errno.ENOSPC, errno.EDQUOT) else REFUSED_STATUS
        answer = f"cannot keep {flags.url} on this machine: {error}; make room, or move HF_HOME or MUSTER_CACHE_DIR"
    except KeyboardInterrupt:
        status, answer = 1, f"the download of {flags.url} was interrupted"
    print(answer.replace("\n", " "))
    sys.exit(status)
