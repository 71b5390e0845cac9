"""Extraction records only the states that are stored, in their stored form."""

import numpy as np
import pytest
import torch

import tsplat as api
from tiny import add_dataset, build_model, make_random_items
from tsplat.cache import quantization
from tsplat.cache.quantization_gpu import TorchEncoder
from tsplat.cache.shard_writer import write_shard
from tsplat.errors import ConfigurationError, TsplatError
from tsplat.model.engine import Engine
from tsplat.model.resolution import Model
from tsplat_jobs.extract.job import ExtractConfig
from tsplat_readers.training.synthetic import SyntheticSource


@pytest.mark.parametrize("width", [24, 192])
def test_the_torch_encoder_gives_the_bytes_of_the_numba_encoder(width):
    generator = np.random.default_rng(0)
    layers = (generator.standard_normal((5, 40, width)) * 10.0 ** generator.integers(-6, 4, (40, 1))).astype(np.float16)
    layers[:, 0] = 0
    encode_layer = TorchEncoder()
    for layer, expected in zip(layers, quantization.encode(layers), strict=True):
        np.testing.assert_array_equal(encode_layer(torch.from_numpy(layer)), expected)


@pytest.mark.parametrize(("tokens", "bits"), [("all", 8), ("answer", 8), ("answer", 16), ("last", 16), ("none", 16)])
def test_selecting_and_encoding_in_the_engine_gives_the_same_files(workspace, llama, tokens, bits):
    settings = ExtractConfig(models=[], keep_tokens=tokens, bits=bits).build_settings(Model.find(str(llama), {}), False)
    engine = Engine(build_model("llama"), micro_batch_tokens=150)
    trees = SyntheticSource.generate_random(6, 1, 1).trees
    for tree in trees:
        tree.token_ids[:] %= 50
    encoded_states = engine.run(trees, settings.layers, tokens, TorchEncoder if bits == 8 else None)
    records = [
        write_shard(workspace.storage, settings, list("abcdef"), states, "writer")
        for states in (encoded_states, engine.run(trees, settings.layers))
    ]
    contents = [
        {
            name.removeprefix(record["path"]): workspace.storage.read_bytes(name)
            for name in workspace.storage.list_sizes(record["path"])
        }
        for record in records
    ]
    assert contents[0] == contents[1] and records[0]["item_bytes"] == records[1]["item_bytes"]


def test_for_methods_stores_what_those_methods_read(workspace, llama):
    add_dataset(
        workspace, "mine", train=make_random_items(8, 1), val=make_random_items(4, 2), test=make_random_items(4, 3)
    )
    options = {"models": [str(llama)], "datasets": ["mine"], "executor": "local", "progress": False}
    with pytest.raises(ConfigurationError, match="--for-methods sets --keep-tokens"):
        api.extract(workspace, for_methods="probe", keep_tokens="last", **options)
    with pytest.raises(TsplatError, match="method"):
        api.extract(workspace, for_methods="prob", **options)
    api.extract(workspace, for_methods="likelihood,region", **options)
    assert workspace.activations(llama, "mine", "test").settings.tokens == "last"
    grid = api.train_grid(workspace, methods="likelihood,region", seeds=[0], epochs=1, executor="local", progress=False)
    assert sorted(grid.results["method"].to_pylist()) == ["likelihood", "region"]
    with pytest.raises(TsplatError, match="--for-methods"):
        api.train_grid(workspace, methods="motion", executor="local", progress=False)
