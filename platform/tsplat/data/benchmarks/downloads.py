"""Files at a fixed commit of a public repository, downloaded once into Hugging Face's cache directory."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

from tsplat.errors import TsplatError
from tsplat.io.hashing import make_unique_name
from tsplat.io.hub import find_request_error, get_first_line

GITHUB_ENDPOINT = "https://raw.githubusercontent.com"
TIMEOUT_SECONDS = 10


class DownloadError(TsplatError):
    """The message gives only the cause. The loader adds the file's name and how to obtain it."""


@dataclass(frozen=True)
class _PinnedFile(ABC):
    repo: str
    revision: str
    path: str

    @property
    def location(self) -> str:
        """The provenance string that the catalog stores."""
        return f"{self.repo}@{self.revision}/{self.path}"

    def download(self) -> Path:
        """Return the file's path in the cache, downloading it if needed. Raises `DownloadError` on failure."""
        from httpx2 import TransportError
        from huggingface_hub import is_offline_mode

        try:
            return self._fetch_file()
        # Timeouts, proxies, interrupted transfers and a full disk come from three libraries, with no common base class.
        except Exception as error:
            cause = find_request_error(error)
            detail = get_first_line(cause)
            if is_offline_mode() or isinstance(cause, TransportError):
                detail = "HF_HUB_OFFLINE is set" if is_offline_mode() else f"cannot reach the server: {detail}"
                detail += "; run `tsplat download` on a machine with network access and the same HF_HOME"
            raise DownloadError(detail) from error

    @abstractmethod
    def _fetch_file(self) -> Path: ...


class HubFile(_PinnedFile):
    """A file of a dataset repository on the Hugging Face Hub."""

    def _fetch_file(self) -> Path:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(self.repo, self.path, repo_type="dataset", revision=self.revision))


class GitHubFile(_PinnedFile):
    """A file of a GitHub repository."""

    def _fetch_file(self) -> Path:
        from huggingface_hub import constants, is_offline_mode
        from huggingface_hub.errors import OfflineModeIsEnabled
        from huggingface_hub.utils import http_backoff

        cached_path = Path(constants.HF_ASSETS_CACHE, "tsplat", self.repo, self.revision, self.path)
        if cached_path.is_file():
            return cached_path
        if is_offline_mode():
            raise OfflineModeIsEnabled
        url = f"{GITHUB_ENDPOINT}/{self.repo}/{self.revision}/{self.path}"
        # Retries HTTP 429 and 5xx responses, as hf_hub_download does. A connection error fails at once.
        response = http_backoff("GET", url, timeout=TIMEOUT_SECONDS, retry_on_exceptions=())
        content = response.raise_for_status().content
        cached_path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = cached_path.with_name(make_unique_name())
        temporary_path.write_bytes(content)
        return temporary_path.replace(cached_path)
