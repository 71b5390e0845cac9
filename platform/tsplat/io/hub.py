"""Access to repositories on the Hugging Face hub: retries, fallback to the local cache, and error messages."""

import logging
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from tsplat.errors import TsplatError

if TYPE_CHECKING:
    from huggingface_hub import HfFileMetadata, RepoFile

logger = logging.getLogger(__name__)

RETRY_DELAYS_SECONDS = (1, 2, 4, 8, 16)
"""The delay before each retry of an HTTP 429 response, unless its headers request a longer one."""


class RepositoryUnavailable(TsplatError):
    """The hub responded, but has no such repository, revision or file for this user."""


@dataclass(frozen=True)
class HubSnapshot:
    """One commit of a model repository. Methods that send a request raise `TsplatError` if it fails."""

    repo_id: str
    directory: Path
    """The commit's directory in the local hub cache. It contains the files downloaded so far."""

    @property
    def revision(self) -> str:
        """The commit hash."""
        return self.directory.name

    @classmethod
    def fetch(cls, repo_id: str, revision: str | None, patterns: Sequence[str]) -> Self:
        """Resolve `revision` (None: the main branch) and download the top-level files that match `patterns`.

        If the hub does not serve them, the commit that the local cache has for `revision` is used.
        """
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils import disable_progress_bars

        download_snapshot = partial(
            snapshot_download, repo_id, revision=revision, allow_patterns=list(patterns), ignore_patterns=["*/*"]
        )
        try:
            if not re.fullmatch("[0-9a-f]{40}", revision or ""):
                _require_reachable_hub(repo_id, revision)
            with _wrap_hub_errors(repo_id), disable_progress_bars():
                return cls(repo_id, Path(str(retry_rate_limited(download_snapshot))))
        except TsplatError:
            with suppress(OSError, ValueError):
                return cls(repo_id, Path(str(download_snapshot(local_files_only=True))))
            raise

    @cached_property
    def listing(self) -> "dict[str, RepoFile]":
        """The commit's files by path, from the local cache. Empty if the cache has no listing."""
        from huggingface_hub import errors, get_cached_repo_tree

        try:
            return {file.path: file for file in get_cached_repo_tree(self.repo_id, revision=self.revision)}
        except errors.CachedRepoTreeNotFoundError:
            return {}

    def fetch_file_metadata(self, filename: str) -> "HfFileMetadata | None":
        """Return the ETag and size of `filename`, or None if the commit has no such file."""
        from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

        if self.listing and filename not in self.listing:
            return None
        url = hf_hub_url(self.repo_id, filename, revision=self.revision)
        with _wrap_hub_errors(self.repo_id), suppress(errors.RemoteEntryNotFoundError):
            return retry_rate_limited(lambda: get_hf_file_metadata(url))
        return None

    def fetch_tensor_shapes(self, filename: str) -> dict[str, list[int]]:
        """Return each tensor's shape from the header of the safetensors file `filename`, using range requests."""
        from huggingface_hub import HfApi

        with _wrap_hub_errors(self.repo_id):
            header = retry_rate_limited(
                lambda: HfApi().parse_safetensors_file_metadata(self.repo_id, filename, revision=self.revision)
            )
        return {name: tensor.shape for name, tensor in header.tensors.items()}

    def download_file(self, filename: str) -> None:
        """Download `filename` into `directory`. Sends no request if it is there."""
        from huggingface_hub import hf_hub_download

        with _wrap_hub_errors(self.repo_id):
            hf_hub_download(self.repo_id, filename, revision=self.revision)

    def download_optional_file(self, filename: str) -> None:
        """Download `filename` if the commit has it and the hub serves it: a cached model remains usable without it."""
        from huggingface_hub.utils import disable_progress_bars

        if filename in self.listing and not (self.directory / filename).exists():
            with suppress(TsplatError), disable_progress_bars():
                if self.fetch_file_metadata(filename):
                    self.download_file(filename)


@dataclass(frozen=True)
class DatasetSnapshot:
    """One commit of a dataset repository. Every method raises `TsplatError` if a request fails."""

    repo_id: str
    revision: str
    """The commit hash."""
    file_sizes: dict[str, int]
    """The size in bytes of each file, by path."""

    @classmethod
    def fetch(cls, repo_id: str, revision: str | None) -> Self:
        """Resolve `revision` (None: the main branch) to a commit, and list its files."""
        from huggingface_hub import HfApi, RepoFile, constants

        api = HfApi()
        with _wrap_hub_errors(repo_id, "dataset"):
            commit = retry_rate_limited(
                lambda: api.dataset_info(repo_id, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT).sha
            )
            entries = retry_rate_limited(
                lambda: list(api.list_repo_tree(repo_id, recursive=True, revision=commit, repo_type="dataset"))
            )
        return cls(repo_id, str(commit), {entry.path: entry.size for entry in entries if isinstance(entry, RepoFile)})

    def download_file(self, path: str) -> Path:
        """Return the file's path in the local hub cache, downloading it if needed."""
        from huggingface_hub import hf_hub_download

        with _wrap_hub_errors(self.repo_id, "dataset"):
            return Path(hf_hub_download(self.repo_id, path, repo_type="dataset", revision=self.revision))

    def read_card(self) -> dict[str, Any]:
        """Return the YAML metadata of the repository's `README.md`, which is empty if there is none."""
        from huggingface_hub import metadata_load

        if "README.md" not in self.file_sizes:
            return {}
        path = self.download_file("README.md")
        with _wrap_hub_errors(self.repo_id, "dataset"):
            return metadata_load(path) or {}


def _require_reachable_hub(repo_id: str, revision: str | None) -> None:
    """Raise `TsplatError` if the hub is unreachable. `snapshot_download` has no timeout for resolving `revision`."""
    from huggingface_hub import HfApi, constants

    with suppress(RepositoryUnavailable), _wrap_hub_errors(repo_id):
        retry_rate_limited(
            lambda: HfApi().model_info(repo_id, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        )


def retry_rate_limited[Result](send_request: Callable[[], Result]) -> Result:
    """Return `send_request()`, retrying on HTTP 429. huggingface_hub retries file downloads, but not API calls."""
    from huggingface_hub.utils import parse_ratelimit_headers

    for default_delay in RETRY_DELAYS_SECONDS:
        try:
            return send_request()
        except OSError as error:
            response = getattr(find_request_error(error), "response", None)
            if response is None or getattr(response, "status_code", None) != 429:
                raise
            retry_after = response.headers.get("Retry-After", "")
            delay = max(default_delay, int(retry_after) if retry_after.isdecimal() else 0)
            if (rate_limit := parse_ratelimit_headers(response.headers)) and rate_limit.remaining == 0:
                delay = max(delay, rate_limit.reset_in_seconds)
            logger.warning("The hub responded with HTTP 429 (rate limit). Retrying in %s s.", delay)
            time.sleep(delay)
    return send_request()


def find_request_error(error: BaseException) -> BaseException:
    """Return the failed request's error if huggingface_hub wrapped it in the cache miss `error`, or else `error`."""
    from huggingface_hub.errors import LocalEntryNotFoundError

    return error.__cause__ if isinstance(error, LocalEntryNotFoundError) and error.__cause__ else error


@contextmanager
def _wrap_hub_errors(repo_id: str, repo_type: Literal["model", "dataset"] = "model") -> Iterator[None]:
    from httpx2 import HTTPError, TransportError
    from huggingface_hub import constants, errors

    try:
        yield
    except (OSError, ValueError, HTTPError, errors.SafetensorsParsingError, errors.XetDownloadError) as error:
        cause = find_request_error(error)
        detail = get_first_line(cause)
        if isinstance(cause, errors.GatedRepoError):
            page = repo_id if repo_type == "model" else f"datasets/{repo_id}"
            raise TsplatError(
                f"{repo_id} is gated. Accept its terms at https://huggingface.co/{page}, "
                "then set HF_TOKEN or run `hf auth login`."
            ) from error
        if isinstance(cause, TransportError | errors.OfflineModeIsEnabled):
            detail = "HF_HUB_OFFLINE is set" if constants.is_offline_mode() else detail
            if repo_type == "dataset":
                raise TsplatError(
                    f"Cannot reach the hub at {constants.ENDPOINT} ({detail}). Ingest {repo_id!r} on a machine with "
                    "network access. The workspace then holds its items."
                ) from error
            raise TsplatError(
                f"Cannot reach the hub at {constants.ENDPOINT} ({detail}), and the cache {constants.HF_HUB_CACHE} "
                f"lacks files of the model {repo_id!r}. On a machine with network access, run "
                f"`tsplat download --models {repo_id}` with HF_HOME set to a directory that both machines use."
            ) from error
        status_code = cause.response.status_code if isinstance(cause, errors.HfHubHTTPError) else None
        if status_code == 429:
            raise TsplatError(
                f"Cannot get the {repo_type} {repo_id!r}: the hub still responds with HTTP 429 (rate limit) after "
                "retries. Try again later, or set HF_TOKEN for a higher limit."
            ) from error
        if status_code in (401, 403, 404) or isinstance(cause, errors.HFValidationError):
            local_cause = "it is not a directory, and " if repo_type == "model" else ""
            raise RepositoryUnavailable(
                f"Cannot get the {repo_type} {repo_id!r}: {local_cause}the hub does not serve it ({detail}). "
                f"A gated or private {repo_type} needs HF_TOKEN."
            ) from error
        raise TsplatError(f"Cannot get the {repo_type} {repo_id!r} from {constants.ENDPOINT}: {detail}") from error


def get_first_line(error: BaseException) -> str:
    """Return the first line of the message of `error`, or its type's name if the message is empty."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
