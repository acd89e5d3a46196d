"""One repository of the Hugging Face Hub, through huggingface_hub and so with its endpoint, cache and offline mode."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

from muster.ingest.fetch_errors import FetchError, RefusedError, UnreachableError

TOO_MANY_REQUESTS = 429


def causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


class HubClient:
    """It downloads into `cache`, or else the account's, and takes from the account's what is there already.

    A `guest` is not the account: it has only the token in HF_TOKEN, and sees that cache only in offline mode.
    """

    def __init__(self, repo: str, dataset: bool, cache: Path | None, guest: bool) -> None:
        self._repo, self._type = repo, "dataset" if dataset else "model"
        self._url = f"hf://{'datasets/' if dataset else ''}{repo}"
        accounts = Path(constants.HF_HUB_CACHE)
        self._caches = [cache or accounts, *([accounts] if constants.HF_HUB_OFFLINE or not guest else [])]
        self._token: str | bool = (os.environ.get("HF_TOKEN") if guest else hub.get_token()) or False
        self._api = hub.HfApi(token=self._token)
        # Its calls to the API have no timeout of their own.
        get_session().timeout = httpx.Timeout(constants.HF_HUB_DOWNLOAD_TIMEOUT)
        hub.logging.set_verbosity_error()

    def resolve(self, revision: str) -> str:
        with self._explained(f"{self._url}@{revision}"):
            found = self._api.resolve_revision(
                self._repo, revision=revision, repo_type=self._type, cache_dir=self._caches[0]
            )
        return str(found.resolved)

    def list_files(self, commit: str, folder: str) -> tuple[dict[str, int], FetchError | None]:
        """The size of each file below `folder`. With an error, they are only those that a cache holds."""
        for cache in self._caches:
            with suppress(errors.CachedRepoTreeNotFoundError, errors.HFValidationError):
                tree = hub.get_cached_repo_tree(self._repo, repo_type=self._type, revision=commit, cache_dir=cache)
                return {file.path: file.size for file in tree}, None
        try:
            with self._explained(f"{self._url}@{commit}/{folder}".rstrip("/")):
                entries = self._api.list_repo_tree(
                    self._repo, folder or None, recursive=True, revision=commit, repo_type=self._type
                )
                return {file.path: file.size for file in entries if isinstance(file, hub.RepoFile)}, None
        except FetchError as error:
            if not isinstance(error, UnreachableError) and not constants.HF_HUB_OFFLINE:
                raise
            held = [(root, file) for root in self._snapshots(commit) for file in root.rglob("*") if file.is_file()]
            return {str(file.relative_to(root)): file.stat().st_size for root, file in held}, error

    def cached(self, commit: str, file: str) -> Path | None:
        return next((root / file for root in self._snapshots(commit) if (root / file).is_file()), None)

    def download(self, commit: str, file: str) -> Path:
        with self._explained(f"{self._url}@{commit}/{file}"):
            return self.cached(commit, file) or Path(
                self._api.hf_hub_download(
                    self._repo, file, repo_type=self._type, revision=commit, cache_dir=self._caches[0]
                )
            )

    def read_start(self, commit: str, file: str, count: int) -> bytes:
        url = hub.hf_hub_url(self._repo, file, repo_type=self._type, revision=commit)
        headers = build_hf_headers(token=self._token) | {"Range": f"bytes=0-{count - 1}", "Accept-Encoding": "identity"}
        with (
            self._explained(f"{self._url}@{commit}/{file}"),
            get_session().stream("GET", url, headers=headers) as reply,
        ):
            hf_raise_for_status(reply)
            # A server may ignore the range.
            return next(reply.iter_bytes(count), b"")

    def _snapshots(self, commit: str) -> list[Path]:
        repo = repo_folder_name(repo_id=self._repo, repo_type=self._type)
        return [cache / repo / "snapshots" / commit for cache in self._caches]

    @contextmanager
    def _explained(self, what: str) -> Iterator[None]:
        try:
            yield
        except errors.HFValidationError as error:
            raise RefusedError(f"{self._url} is not the name of a repository: {error}") from error
        except Exception as error:  # The library, httpx and Xet share no narrower class.
            if isinstance(error, OSError) and error.errno is not None:
                raise
            raise self._explain(what, error) from error

    def _explain(self, what: str, error: Exception) -> FetchError:
        if constants.HF_HUB_OFFLINE:
            return RefusedError(
                f"{what} is not all in the cache {constants.HF_HUB_CACHE}, and HF_HUB_OFFLINE is set; unset that, or "
                f"fill the cache with `hf download {self._repo} --repo-type {self._type}` where there is a network"
            )
        answer = next((cause for cause in causes(error) if isinstance(cause, errors.HfHubHTTPError)), None)
        status = answer.response.status_code if answer is not None else 0
        if not 400 <= status < 500 or status == TOO_MANY_REQUESTS:
            reason = f"it answers {status}" if status else str(list(causes(error))[-1]) or type(error).__name__
            return UnreachableError(
                f"cannot fetch {what} from {constants.ENDPOINT}: {reason}; check the network and HF_ENDPOINT, "
                "or give a local copy"
            )
        give_token = (
            f"give {'another' if self._token else 'a'} token that has access: by `hf auth login` for the command line, "
            "and as env.HF_TOKEN in a job for a cluster"
        )
        if isinstance(answer, errors.GatedRepoError):
            page = f"{constants.ENDPOINT}/{self._url.removeprefix('hf://')}"
            return RefusedError(f"{self._url} is gated; ask for access at {page}, and {give_token}")
        if isinstance(answer, errors.RevisionNotFoundError):
            return RefusedError(f"{what}: there is no such revision; give a branch, a tag or a commit after the @")
        if isinstance(answer, errors.RemoteEntryNotFoundError):
            return RefusedError(f"{what} does not exist; check the path")
        other_kind = "" if self._type == "dataset" else f" (a data set is hf://datasets/{self._repo})"
        return RefusedError(
            f"{self._url} does not exist or is private: {constants.ENDPOINT} answers {status}; "
            f"check the name{other_kind}, or {give_token}"
        )
