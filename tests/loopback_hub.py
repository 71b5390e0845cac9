"""A hub of models and datasets on loopback, for the real huggingface_hub client."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote

from huggingface_hub import constants
from huggingface_hub.utils._shared_blobs import publish_blob_to_shared_store

from benchmark_files import BenchmarkServer
from tsplat.data.benchmarks import downloads

COMMIT = "c0ffee" * 6 + "0123"


def compute_xet_hash(content):
    """Return a fake Xet hash: 64 hexadecimal digits that differ from the SHA-256."""
    return hashlib.blake2s(content).hexdigest()


def compute_git_object_id(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


class LoopbackHub(BenchmarkServer):
    """Serves model repositories in addition to the benchmark files of `BenchmarkServer`."""

    def __init__(self):
        super().__init__({})
        self.RequestHandlerClass = type("Handler", (_ModelRoutes, self.RequestHandlerClass), {})
        self.repositories = {}
        self.dataset_commits = {}
        """The files of each (repository, commit)."""
        self.dataset_branches = {}
        """The commit of each (repository, branch)."""
        self.lfs_suffixes = (".safetensors", ".bin")
        self.rate_limited_count = 0
        """The number of further requests that match `rate_limited_pattern` and get HTTP 429."""
        self.rate_limited_pattern = ""
        self.rate_limit_headers = {}
        self.full_downloads = []

    def add_model(self, repo_id, directory):
        self.repositories[repo_id] = {path.name: path.read_bytes() for path in Path(directory).iterdir()}
        return repo_id

    def commit_dataset(self, repo_id, files, branch="main"):
        """Point `branch` to a new commit with `files`, a dictionary of bytes by path, and return its hash."""
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.dataset_commits[repo_id, commit] = files
        self.dataset_branches[repo_id, branch] = commit
        return commit

    def stop(self):
        self.shutdown()
        self.server_close()

    def describe_file(self, name, content):
        entry = {"type": "file", "path": name, "size": len(content), "oid": compute_git_object_id(content)}
        if name.endswith(self.lfs_suffixes):
            entry["lfs"] = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 130}
            entry["xetHash"] = compute_xet_hash(content)
        return entry


class _ModelRoutes:
    def do_HEAD(self):
        """Send the response's headers and return its body."""
        hub, path = self.server, self.path.partition("?")[0]
        if hub.rate_limited_count and re.search(hub.rate_limited_pattern, f"{self.command} {path}"):
            hub.rate_limited_count -= 1
            return self.send_headers(429, b"", hub.rate_limit_headers)
        if match := re.fullmatch("/api/datasets/([^/]+/[^/]+)(?:/(tree|revision)/([^/]+))?", path):
            return self.send_dataset_metadata(*match.groups())
        match = re.fullmatch("/datasets/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", unquote(path))
        if match and (files := hub.dataset_commits.get((match[1], match[2]))):
            return self.send_file_headers(match[3], files.get(match[3]), match[2])
        api_match = re.fullmatch("/api/models/([^/]+/[^/]+)(/tree/.+|/revision/.+)?", path)
        file_match = re.fullmatch("/([^/]+/[^/]+)/resolve/[^/]+/(.+)", path)
        if not (match := api_match or file_match):
            return super().do_HEAD()
        hub.requests.append(path)
        if (files := hub.repositories.get(match[1])) is None:
            return self.send_headers(404, b"", {"X-Error-Code": "RepoNotFound"})
        if file_match:
            return self.send_file_headers(match[2], files.get(match[2]))
        is_listing = (match[2] or "").startswith("/tree/")
        body = [hub.describe_file(*file) for file in files.items()] if is_listing else {"id": match[1], "sha": COMMIT}
        return self.send_headers(200, json.dumps(body).encode(), {})

    def send_dataset_metadata(self, repo_id, endpoint, revision):
        hub, revision = self.server, unquote(revision or "main")
        commit = hub.dataset_branches.get((repo_id, revision), revision)
        if (files := hub.dataset_commits.get((repo_id, commit))) is None:
            error_code = "RevisionNotFound" if (repo_id, "main") in hub.dataset_branches else "RepoNotFound"
            return self.send_headers(404, b"", {"X-Error-Code": error_code})
        is_listing = endpoint == "tree"
        body = [hub.describe_file(*file) for file in files.items()] if is_listing else {"id": repo_id, "sha": commit}
        return self.send_headers(200, json.dumps(body).encode(), {})

    def send_file_headers(self, name, content, commit=COMMIT):
        if content is None:
            return self.send_headers(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        entry = self.server.describe_file(name, content)
        headers = {"ETag": f'"{entry.get("lfs", entry)["oid"]}"', "X-Repo-Commit": commit}
        if byte_range := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.send_headers(206, content[int(byte_range[1]) : int(byte_range[2]) + 1], headers)
        if self.command == "GET":
            self.server.full_downloads.append(name)
        return self.send_headers(200, content, headers)

    def send_headers(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        return body


@contextmanager
def serve_hub(home_directory, monkeypatch):
    """Direct all downloads of this process and its children to a new `LoopbackHub`, and into an empty cache."""
    with LoopbackHub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.005,), daemon=True).start()
        settings = {
            "HF_HUB_CACHE": str(home_directory / "hub"),
            "HF_ASSETS_CACHE": str(home_directory / "assets"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_XET": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
            monkeypatch.setenv(name, str(value))
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(downloads, "GITHUB_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield hub
        hub.shutdown()


def move_to_shared_store(snapshot_path):
    """Apply to a downloaded file the step that huggingface_hub applies after a Xet transfer."""
    content = snapshot_path.read_bytes()
    assert publish_blob_to_shared_store(
        blob_path=str(snapshot_path.resolve()),
        xet_hash=compute_xet_hash(content),
        cache_dir=constants.HF_HUB_CACHE,
        expected_size=len(content),
    )
    assert snapshot_path.resolve().name == compute_xet_hash(content)
