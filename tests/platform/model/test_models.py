"""Model identity, parameter counts and hub access, against a loopback hub."""

import hashlib
import json
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import peft
import pytest
import torch
from huggingface_hub import constants, hf_hub_download

from loopback_hub import compute_git_object_id, compute_xet_hash, move_to_shared_store, serve_hub
from tiny import build_model, tokenizer
from tsplat.errors import TsplatError
from tsplat.io.hashing import compute_digest
from tsplat.model.resolution import Model

REPO_ID = "owner/tiny"


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch, llama):
    with serve_hub(tmp_path, monkeypatch) as server:
        server.add_model(REPO_ID, llama)
        yield server


@pytest.fixture
def delays(monkeypatch):
    recorded_delays = []
    monkeypatch.setattr(time, "sleep", recorded_delays.append)
    return recorded_delays


@pytest.fixture(scope="module")
def sharded_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sharded")
    build_model("llama").save_pretrained(directory, max_shard_size="14KB")
    assert len(list(directory.glob("*.safetensors"))) > 10
    return directory


def compute_sha256(content):
    return hashlib.sha256(content).hexdigest()


def compute_expected_id(directory, xet_indices=(), config_name="config.json", base_id=None):
    """Return format 1's weights id, using the Xet hash instead of the SHA-256 for the files at `xet_indices`."""
    hashes = [
        (compute_xet_hash if index in xet_indices else compute_sha256)(path.read_bytes())
        for index, path in enumerate(sorted(Path(directory).glob("*.safetensors")))
    ]
    return compute_digest(
        compute_sha256(Path(directory, config_name).read_bytes()), hashes, *([base_id] if base_id else [])
    )


def download_to_shared_store(repo_id):
    model = Model.find(repo_id)
    model.download()
    for path in model.directory.glob("*.safetensors"):
        move_to_shared_store(path)
    return model.directory


def test_importing_the_module_imports_only_the_standard_library():
    code = (
        "import sys; before = set(sys.modules); import tsplat.model.resolution;"
        "print(*{name.split('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["tsplat"]


def test_weights_id_is_the_same_before_and_after_a_xet_download(hub, llama, tmp_path, monkeypatch):
    expected = compute_expected_id(llama)
    assert Model.find(llama).weights_id == Model.find(REPO_ID).weights_id == expected
    assert "model.safetensors" not in hub.full_downloads
    snapshot_directory = download_to_shared_store(REPO_ID)
    linked_directory = tmp_path / "linked"
    linked_directory.mkdir()
    for path in snapshot_directory.iterdir():
        (linked_directory / path.name).symlink_to(path)
    hub.stop()

    hashed_paths, file_digest = [], hashlib.file_digest
    monkeypatch.setattr(
        hashlib, "file_digest", lambda file, name: hashed_paths.append(file.name) or file_digest(file, name)
    )
    for name in (REPO_ID, snapshot_directory, linked_directory):
        assert Model.find(str(name)).weights_id == expected
    assert {Path(path).name for path in hashed_paths} == {"config.json"}


def test_a_file_name_that_looks_like_a_hash_is_not_trusted(llama, tmp_path):
    directory = shutil.copytree(llama, tmp_path / "copy")
    (directory / "model.safetensors").symlink_to((directory / "model.safetensors").rename(tmp_path / ("ab" * 32)))
    assert Model.find(str(directory)).weights_id == compute_expected_id(llama)


def test_weights_outside_lfs_are_identified_by_sha256(hub, llama):
    hub.lfs_suffixes = ()
    model, files = Model.find(REPO_ID), hub.repositories[REPO_ID]
    assert model.weights_id == compute_expected_id(llama)
    legacy_id = compute_digest(
        compute_sha256(files["config.json"]), [compute_git_object_id(files["model.safetensors"])]
    )
    assert model.has_weights_id(legacy_id)


@pytest.mark.parametrize("is_downloaded", [False, True])
def test_ids_computed_from_xet_hashes_are_recognized(is_downloaded, hub, sharded_directory, llama):
    hub.add_model(REPO_ID, sharded_directory)
    if is_downloaded:
        download_to_shared_store(REPO_ID)
        hub.stop()
    model = Model.find(REPO_ID)
    assert model.weights_id == compute_expected_id(sharded_directory)
    for xet_indices in ((), range(1000), range(3), range(10), (0, 1, 2, 5, 9)):
        assert model.has_weights_id(compute_expected_id(sharded_directory, xet_indices))
    assert not model.has_weights_id(compute_expected_id(llama))
    assert not model.has_weights_id(compute_expected_id(llama, [0]))


def test_an_adapters_ids_computed_from_xet_hashes_are_recognized(hub, llama, tmp_path):
    base_model, directory = build_model("llama"), tmp_path / "adapter"
    adapter = peft.get_peft_model(base_model, peft.LoraConfig(r=2, target_modules=["q_proj"]))
    adapter.peft_config["default"].base_model_name_or_path = REPO_ID
    adapter.save_pretrained(directory, save_embedding_layers=False)
    hub.add_model("owner/adapter", directory)
    weights_ids = [
        compute_expected_id(directory, adapter_indices, "adapter_config.json", compute_expected_id(llama, base_indices))
        for adapter_indices in ((), [0])
        for base_indices in ((), [0])
    ]
    assert all(map(Model.find("owner/adapter").has_weights_id, weights_ids))
    download_to_shared_store(REPO_ID)
    download_to_shared_store("owner/adapter")
    model = Model.find("owner/adapter")
    assert model.weights_id == Model.find(str(directory)).weights_id == weights_ids[0]
    assert all(map(model.has_weights_id, weights_ids))
    assert not model.has_weights_id(compute_expected_id(llama))


def test_parameters_are_counted_from_headers_without_a_download(hub, tmp_path):
    network, directory = build_model("llama").to(torch.bfloat16), tmp_path / "bfloat16"
    network.save_pretrained(directory, max_shard_size="50KB")
    config = json.loads((directory / "config.json").read_text())
    del config["dtype"]
    (directory / "config.json").write_text(json.dumps(config))
    model = Model.find(hub.add_model(REPO_ID, directory))
    assert model.n_parameters == Model.find(str(directory)).n_parameters == network.num_parameters()
    assert not any(name.endswith(".safetensors") for name in hub.full_downloads)
    model.download()
    hub.stop()
    assert Model.find(REPO_ID).n_parameters == network.num_parameters()


def test_a_truncated_weight_file_is_named(llama, tmp_path):
    path = shutil.copytree(llama, tmp_path / "copy") / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(TsplatError, match=r"model\.safetensors is not a valid safetensors file"):
        _ = Model.find(str(path.parent)).n_parameters


def test_a_processors_chat_template_is_used_if_the_tokenizer_has_none(hub, tmp_path):
    hub.repositories[REPO_ID]["chat_template.json"] = json.dumps({"chat_template": "processor"}).encode()
    model = Model.find(REPO_ID)
    assert model.tokenizer.chat_template == "processor"
    tokenizer().save_pretrained(tmp_path / "tokenizer")
    assert model.tokenizer_id == Model.find(str(tmp_path / "tokenizer")).tokenizer_id

    hub.repositories["owner/both"] = hub.repositories[REPO_ID] | {"chat_template.jinja": b"tokenizer"}
    assert Model.find("owner/both").tokenizer.chat_template == "tokenizer"

    # A snapshot that an earlier version cached has no such file.
    (model.directory / "chat_template.json").unlink()
    hub.stop()
    assert Model.find(REPO_ID).tokenizer.chat_template is None


@pytest.mark.parametrize("is_offline", [False, True])
def test_an_unreachable_hub_is_reported_with_the_download_command(is_offline, hub, monkeypatch, delays):
    model = Model.find(REPO_ID)
    assert model.weights_id
    hub.stop()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
    message = f"Cannot reach the hub at {hub.url} .*{'HF_HUB_OFFLINE' if is_offline else 'refused'}.*tsplat download"
    for action in (
        lambda: Model.find("owner/other"),
        lambda: Model.find(REPO_ID).weights_id,
        lambda: model.n_parameters,
        model.download,
    ):
        with pytest.raises(TsplatError, match=message):
            action()


def test_a_hub_that_never_responds_times_out_and_the_cache_is_used(monkeypatch):
    expected = Model.find(REPO_ID).directory
    with socket.create_server(("127.0.0.1", 0)) as silent_server:
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{silent_server.getsockname()[1]}")
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.1)
        assert Model.find(REPO_ID).directory == expected
        with pytest.raises(TsplatError, match=r"Cannot reach the hub .*timed out"):
            Model.find("owner/other")


def test_an_unknown_model_is_not_reported_as_a_network_error():
    with pytest.raises(TsplatError, match=r"'owner/typo': it is not a directory, and the hub does not .*presets"):
        Model.find("owner/typo")


@pytest.mark.parametrize(
    "pattern", ["/api/models/owner/tiny$", "/revision/", "/tree/", "config", "HEAD .*safetensors", "GET .*safetensors"]
)
def test_each_rate_limited_request_is_retried(pattern, hub, llama, delays):
    hub.rate_limited_pattern, hub.rate_limited_count = pattern, 2
    model = Model.find(REPO_ID)
    assert model.weights_id == compute_expected_id(llama)
    assert model.n_parameters == build_model("llama").num_parameters()
    model.download()
    assert hub.rate_limited_count == 0


@pytest.mark.parametrize("headers", [{"Retry-After": "40"}, {"RateLimit": '"api";r=0;t=40'}])
def test_retries_use_the_requested_delay_and_are_bounded(headers, hub, delays):
    hub.rate_limited_count, hub.rate_limit_headers = 1000, headers
    with pytest.raises(TsplatError, match=r"HTTP 429.*HF_TOKEN"):
        Model.find(REPO_ID)
    assert delays == [40] * 5


def test_a_partly_downloaded_checkpoint_is_completed(hub, sharded_directory):
    names = sorted(path.name for path in sharded_directory.glob("*.safetensors"))
    hub.add_model(REPO_ID, sharded_directory)
    move_to_shared_store(Path(hf_hub_download(REPO_ID, names[1])))
    model = Model.find(REPO_ID)
    assert model.weights_id == compute_expected_id(sharded_directory)
    model.download()
    assert sorted(name for name in hub.full_downloads if name in names) == names
