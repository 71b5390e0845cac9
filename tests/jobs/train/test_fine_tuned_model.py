"""Evaluating a detector on a LoRA adapter of its model."""

import json
from pathlib import Path

import numpy as np
import pytest
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import tiny
from experiment_setup import add_cached_datasets, read_code_blocks
from tiny import make_random_rows, save_model, write_jsonl
from tsplat.model.resolution import Model


def test_a_detector_is_evaluated_on_a_fine_tuned_model(tsplat, tmp_path):
    base_path = save_model("llama", tmp_path / "base")
    config = LoraConfig(target_modules=["q_proj", "down_proj"], r=2, init_lora_weights=False)
    tuned_model = get_peft_model(AutoModelForCausalLM.from_pretrained(base_path), config).eval()
    tuned_model.save_pretrained(adapter_path := str(tmp_path / "adapter"))
    add_cached_datasets(tsplat.workspace, base_path, "a")
    (toml,) = read_code_blocks("experiments.md", "toml")
    Path(tsplat.workspace.location, "tsplat.toml").write_text(toml.replace("/models/fine-tuned", adapter_path))
    tsplat("extract", "--models", "my-model", "--datasets", "a", "--splits", "test")
    answer, base_answer = (tsplat.workspace.activations(name, "a")[0].candidates[0] for name in ("my-model", base_path))
    unmerged_states, _ = tiny.run_plain_pass(tuned_model, answer.token_ids)
    tiny.assert_float16_close(answer.states(), unmerged_states)
    assert not np.allclose(answer.states(), base_answer.states(), atol=0.01)

    tsplat("train-grid", "--models", base_path, "--methods", "probe")
    ((run_id,),) = tsplat.query_rows("SELECT run_id FROM results")
    assert "trained-on-" in tsplat("evaluate", run_id, "--models", "my-model")
    assert tsplat.query_rows("SELECT model FROM results") == [(base_path,)]
    stored_scores = dict(
        tsplat.query_rows(
            "SELECT item_id, list(score ORDER BY candidate) FROM scores JOIN runs USING (run_id) "
            "WHERE model = 'my-model' AND variant = ? GROUP BY 1",
            f"trained-on-{base_path}",
        )
    )
    command = (
        "score",
        "--detector",
        run_id,
        "--model",
        adapter_path,
        write_jsonl(tmp_path / "new.jsonl", make_random_rows(1, 1)),
    )
    assert "is not the model" in tsplat(*command, code=1)
    live_output = json.loads(tsplat(*command, "--other-model"))
    assert live_output["scores"] == pytest.approx(stored_scores[live_output["id"]], abs=2e-3)

    original_weights_id = Model.find(adapter_path).weights_id
    save_model("llama", base_path, seed=1)
    assert Model.find(adapter_path).weights_id != original_weights_id
