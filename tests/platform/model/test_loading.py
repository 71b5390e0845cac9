"""Which checkpoints load, and which are refused and when."""

import json
import logging
import shutil
import sys
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from test_engine import EDGE_CASE_ITEMS

from loopback_hub import serve_hub
from tiny import (
    add_dataset,
    assert_equals_plain_passes,
    assert_float16_close,
    build_model,
    fill_cache,
    make_random_items,
    save_model,
    tokenizer,
)
from tsplat.errors import TsplatError
from tsplat.model.engine import load_engine
from tsplat.model.gpus import GpuUnavailableError
from tsplat.model.prompts import TreeBuilder
from tsplat.model.resolution import Model
from tsplat_readers.export import pack_reader
from tsplat_readers.live import LiveDetector
from tsplat_readers.registry import ScorerConfig

TEXT = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": 400,
    "initializer_range": 0.15,
}
# As deep as the text model, so that the tower's blocks could be mistaken for the decoder's.
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2}
CLIP = TOWER | {"model_type": "clip_vision_model", "image_size": 28, "patch_size": 14}
PIXTRAL = TOWER | {"model_type": "pixtral", "image_size": 28, "patch_size": 14}
QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 4, "num_heads": 2, "out_hidden_size": 32}
QWEN_TEXT = TEXT | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}
EXPERTS = {"moe_intermediate_size": 16, "num_experts": 4, "num_experts_per_tok": 2}
# Queries are scaled by position beyond original_max_position_embeddings.
YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 8, "llama_4_scaling_beta": 0.5}
MINISTRAL = TEXT | {"model_type": "ministral3", "max_position_embeddings": 256, "rope_parameters": YARN}
VISION_LANGUAGE_MODELS = {
    "mistral3": ("mistral3", TEXT | {"model_type": "mistral", "sliding_window": None}, PIXTRAL, np.inf),
    "ministral3": ("mistral3", MINISTRAL, PIXTRAL, np.inf),
    "qwen3_vl": ("qwen3_vl", QWEN_TEXT, QWEN_TOWER, np.inf),
    "qwen3_vl_moe": ("qwen3_vl_moe", QWEN_TEXT | EXPERTS, QWEN_TOWER, np.inf),
    "llava": ("llava", TEXT | {"model_type": "llama"}, CLIP, np.inf),
    "llava_next": ("llava_next", TEXT | {"model_type": "mistral", "sliding_window": 12}, CLIP, 12),
    "llava-gemma2": ("llava", TEXT | {"model_type": "gemma2", "sliding_window": 6}, CLIP, 0),
    "idefics3": ("idefics3", TEXT | {"model_type": "llama", "pad_token_id": 1}, TOWER, 0),
}
MUSICGEN_PARTS = {"text_encoder": {"model_type": "t5"}, "audio_encoder": {"model_type": "encodec"}, "decoder": {}}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}


def build_vision_language_model(name):
    model_type, text_config, vision_config, _ = VISION_LANGUAGE_MODELS[name]
    config = transformers.AutoConfig.for_model(
        model_type, text_config=dict(text_config), vision_config=dict(vision_config)
    )
    return transformers.AutoModelForImageTextToText.from_config(config).eval()


def build_trees():
    return TreeBuilder(tokenizer()).build(make_random_items(4) + EDGE_CASE_ITEMS)


def update_tensors(directory, tensors, filename="model.safetensors"):
    """Add or replace `tensors` in a checkpoint. A value of None deletes the tensor."""
    path = Path(directory, filename)
    merged_tensors = load_file(path) | tensors
    save_file(
        {name: tensor.clone() for name, tensor in merged_tensors.items() if tensor is not None}, path, {"format": "pt"}
    )


def update_config(directory, **fields):
    path = Path(directory, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def quantize_to_fp8(directory, scale_suffix, scale_shape):
    """Quantize each projection with one scale, and return the dequantized weights."""
    tensors, dequantized_weights = {}, {}
    for name, weight in load_file(Path(directory, "model.safetensors")).items():
        if name.endswith("_proj.weight"):
            scale = weight.abs().max() / 448
            tensors[name] = (weight / scale).to(torch.float8_e4m3fn)
            tensors[name + scale_suffix] = scale.reshape(scale_shape)
            dequantized_weights[name] = tensors[name].float() * scale
    update_tensors(directory, tensors)
    return dequantized_weights


@pytest.mark.parametrize("name", VISION_LANGUAGE_MODELS)
def test_the_text_model_of_a_vision_language_checkpoint_equals_plain_passes(name, tmp_path):
    reference = build_vision_language_model(name)
    reference.save_pretrained(tmp_path)
    engine, trees = load_engine(str(tmp_path)), build_trees()
    assert engine.longest_tree_path == VISION_LANGUAGE_MODELS[name][-1]
    # run_plain_pass hooks the first ModuleList, which must be the decoder's.
    reference.model._modules = dict(
        sorted(reference.model._modules.items(), key=lambda child: child[1] is not reference.get_decoder())
    )
    assert_equals_plain_passes(engine, reference, trees)
    assert_float16_close(engine.clone_with_shared_weights().run(trees).by_layer, engine.run(trees).by_layer)


def test_only_the_text_model_of_a_vision_language_checkpoint_must_match(tmp_path):
    build_vision_language_model("llava").save_pretrained(tmp_path)
    names = load_file(tmp_path / "model.safetensors")
    tower_name = next(name for name in names if "vision_tower" in name and name.endswith("q_proj.weight"))
    text_name = next(name for name in names if "language_model" in name and name.endswith("q_proj.weight"))
    update_tensors(tmp_path, {tower_name: None, f"{tower_name}_scale": torch.ones(1)})
    assert load_engine(str(tmp_path)).n_layers == 4
    update_tensors(tmp_path, {f"{text_name}_scale": torch.ones(1)})
    with pytest.raises(TsplatError, match=r"1 tensors .* ignore, such as \S*language_model\S*q_proj\.weight_scale"):
        load_engine(str(tmp_path))
    update_tensors(tmp_path, {text_name: None, f"{text_name}_scale": None})
    with pytest.raises(TsplatError, match=r"lacks 1 weights, such as \S*language_model\S*q_proj\.weight"):
        load_engine(str(tmp_path))


@pytest.mark.parametrize("quantization", [FP8, None])
@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe"])
def test_fp8_scales_that_would_be_ignored_are_named(architecture, quantization, tmp_path):
    quantize_to_fp8(save_model(architecture, tmp_path), "_scale", ())
    update_config(tmp_path, quantization_config=quantization)
    with pytest.raises(TsplatError, match=r"ignore, such as model\.layers\.0\.\S*_proj\.weight_scale"):
        load_engine(str(tmp_path))


def test_fp8_scales_that_transformers_applies_give_the_dequantized_states(tmp_path):
    reference = build_model("llama")
    reference.load_state_dict(quantize_to_fp8(save_model("llama", tmp_path), "_scale_inv", (1, 1)), strict=False)
    update_config(tmp_path, quantization_config=FP8 | {"dequantize": True})
    assert_equals_plain_passes(load_engine(str(tmp_path)), reference, build_trees())


@pytest.mark.parametrize(
    ("architecture", "name"),
    [
        ("llama", "model.layers.1.self_attn.q_proj.bias"),
        ("llama", "model.layers.1.self_attn.q_norm.weight"),
        ("llama", "model.layers.4.mlp.up_proj.weight"),
        ("llama", "model.embed_norm.weight"),
        ("llama", "lm_head.bias"),
        ("gpt2", "h.0.mlp.c_fc.weight_scale"),
        ("gpt2", "transformer.h.0.attn.c_attn.weight_scale"),
        ("gpt_neox", "gpt_neox.layers.0.attention.dense.weight_scale"),
    ],
)
def test_an_unused_tensor_of_the_text_model_is_named(architecture, name, tmp_path):
    update_tensors(save_model(architecture, tmp_path), {name: torch.ones(32)})
    with pytest.raises(TsplatError, match=f"would ignore, such as .*{name}"):
        load_engine(str(tmp_path))


@pytest.mark.parametrize(
    ("architecture", "names"),
    [
        ("llama", ["vision_tower.encoder.layers.0.fc.weight", "model.vision_tower.layers.0.fc.weight"]),
        ("llama", ["model.mm_projector.0.weight", "v_head.summary.weight", "score.weight"]),
        ("llama", ["mtp.layers.0.fc.weight", "model.mtp_layers.0.fc.weight", "model.layers.4.eh_proj.weight"]),
        ("llama", ["model.layers.0.self_attn.rotary_emb.inv_freq", "model.layers.0.self_attn.k_scale"]),
        ("gpt2", ["h.0.attn.bias", "transformer.h.1.attn.bias", "transformer.h.0.attn.masked_bias"]),
        ("gpt_neox", [f"gpt_neox.layers.0.attention.{name}" for name in ("bias", "rotary_emb.inv_freq")]),
    ],
)
def test_tensors_outside_the_text_model_and_old_buffers_are_accepted(architecture, names, tmp_path):
    update_tensors(save_model(architecture, tmp_path), {name: torch.ones(32) for name in names})
    if any("mtp" in name for name in names):
        update_config(tmp_path, num_nextn_predict_layers=1)
    assert_equals_plain_passes(load_engine(str(tmp_path)), build_model(architecture), build_trees()[:1])


def test_a_tensor_with_a_mismatched_shape_is_named(tmp_path):
    update_tensors(save_model("llama", tmp_path), {"model.norm.weight": torch.ones(31)})
    with pytest.raises(TsplatError, match=r"model\.norm\.weight has the shape \[31\], but config\.json implies \[32\]"):
        load_engine(str(tmp_path))


def test_an_adapter_is_merged_unless_it_has_an_unused_tensor(llama, tmp_path, monkeypatch):
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    adapter = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(llama), config)
    adapter.save_pretrained(tmp_path)
    assert_equals_plain_passes(load_engine(str(tmp_path)), adapter.eval(), build_trees()[:1])
    name = "base_model.model.model.layers.0.self_attn.v_proj.lora_A.weight"
    update_tensors(tmp_path, {name: torch.ones(2, 32)}, "adapter_model.safetensors")
    with pytest.raises(TsplatError, match=r"unexpected adapter keys: \S*v_proj\.lora_A"):
        load_engine(str(tmp_path))
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(TsplatError, match="`lora` extra"):
        Model.find(str(tmp_path)).require_loadable()


def build_quantized_config(method, **fields):
    return {"model_type": "llama", "quantization_config": {"quant_method": method, **fields}}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (build_quantized_config("gptq", bits=4), "'gptq'.*missing package.*(optimum|gptqmodel)"),
        (build_quantized_config("awq", bits=4), "'awq'.*missing package.*gptqmodel"),
        (build_quantized_config("bitsandbytes", load_in_4bit=True), "missing package.*bitsandbytes"),
        (build_quantized_config("compressed-tensors"), "missing package.*compressed.tensors"),
        (build_quantized_config("fbgemm_fp8"), "needs the package fbgemm_gpu"),
        (build_quantized_config("unheard-of"), "'unheard-of', which transformers cannot load"),
        ({"model_type": "t5"}, "'t5', which is an encoder-decoder"),
        ({"model_type": "bart"}, "'bart', which is an encoder-decoder"),
        ({"model_type": "bert"}, "'bert', which is a bidirectional encoder"),
        ({"model_type": "vit"}, "'vit', which is not a causal language model"),
        ({"model_type": "musicgen", **MUSICGEN_PARTS}, "no single text model"),
        ({"model_type": "unheard-of"}, "model type `unheard-of`"),
        ({"model_type": "deepseek_v4"}, r"4 parallel residual streams \(hc_mult=4\)"),
        ({"model_type": "gemma3n"}, r"4 parallel residual streams \(altup_num_inputs=4\)"),
        ({"model_type": "gemma3n_text"}, "4 parallel residual streams"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unsupported_config_is_rejected_before_any_download(config, message, llama, tmp_path, monkeypatch):
    with serve_hub(tmp_path, monkeypatch) as hub:
        hub.repositories[hub.add_model("owner/tiny", llama)]["config.json"] = json.dumps(config).encode()
        with pytest.raises(TsplatError, match=message):
            Model.find("owner/tiny").require_loadable()
        assert "model.safetensors" not in hub.full_downloads


def test_per_tensor_fp8_scales_are_refused_before_any_download(llama, tmp_path, monkeypatch):
    directory = shutil.copytree(llama, tmp_path / "fp8")
    quantize_to_fp8(directory, "_scale", ())
    update_config(directory, quantization_config=FP8)
    with serve_hub(tmp_path, monkeypatch) as hub:
        with pytest.raises(TsplatError, match=r"28 tensors .*weight_scale"):
            Model.find(hub.add_model("owner/fp8", directory)).require_loadable()
        assert "model.safetensors" not in hub.full_downloads


def simulate_old_driver(monkeypatch):
    """Make NVML report one GPU, on which CUDA fails to initialize. Return the list of initialization attempts."""
    attempts = []

    def fail_initialization():
        attempts.append("initialize")
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12020). Please update it.")

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "_raw_device_count_nvml", lambda: 1)
    monkeypatch.setattr(torch.cuda, "device_count", torch.cuda._device_count_nvml)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "_lazy_init", fail_initialization)
    return attempts


def test_an_old_driver_is_an_error_unless_max_gpu_count_is_zero(llama, monkeypatch):
    attempts = simulate_old_driver(monkeypatch)
    for random_weights in (False, True):
        assert load_engine(llama, random_weights=random_weights, max_gpu_count=0).device.type == "cpu"
    assert attempts == []
    for max_gpu_count in (None, 1):
        with pytest.raises(GpuUnavailableError, match=r"driver on your system is too old.*--gpus 0"):
            load_engine(llama, max_gpu_count=max_gpu_count)


def test_a_live_detector_runs_on_the_cpu_with_the_setting_that_the_driver_error_names(workspace, llama, monkeypatch):
    add_dataset(workspace, "words", test=make_random_items(2))
    fill_cache(workspace, llama, "words")
    files = pack_reader(ScorerConfig("likelihood").build(4, 32), workspace.activations(llama, "words"))
    expected = LiveDetector(files).score("the", ["fox", "dog"])
    simulate_old_driver(monkeypatch)
    detector = LiveDetector(files)
    with pytest.raises(GpuUnavailableError, match="CUDA_VISIBLE_DEVICES=''"):
        detector.score("the", ["fox", "dog"])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert detector.score("the", ["fox", "dog"]) == pytest.approx(expected, abs=1e-3)


def test_loading_prints_nothing_and_restores_the_settings_of_transformers(tmp_path, capfd, caplog, monkeypatch):
    update_tensors(save_model("llama", tmp_path), {"score.weight": torch.ones(32)})
    monkeypatch.setattr(transformers.logging, "_tqdm_active", True)
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    capfd.readouterr()
    with caplog.at_level(logging.WARNING, logger="transformers"):
        caplog.clear()
        load_engine(str(tmp_path))
        assert tuple(capfd.readouterr()) == ("", "")
        assert caplog.text == ""
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert "Loading weights" in capfd.readouterr().err
    assert "score.weight" in caplog.text
