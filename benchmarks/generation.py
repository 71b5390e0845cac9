"""Times tsplat's sampler against a loop of `model.generate` over length-sorted batches with as many rows."""

from functools import partial
from itertools import batched

import torch

from common import create_parser, get_data_directory, measure_median_seconds, measure_seconds
from tsplat.data.benchmarks.question_sets import load_question_set
from tsplat.model.engine import load_engine
from tsplat.model.generation import Sampler, SamplingSettings
from tsplat.model.resolution import Model
from tsplat.model.templates import PROMPTS
from tsplat_jobs.generate.job import build_prompts

argument_parser = create_parser(__doc__)
argument_parser.add_argument("--questions", default="nq-open")
argument_parser.add_argument("--limit", type=int, default=32)
argument_parser.add_argument("--samples", type=int, default=8)
argument_parser.add_argument("--max-new-tokens", type=int, default=64)
argument_parser.add_argument("--stop", default="\n")
arguments = argument_parser.parse_args()

model = Model.find(arguments.model)
engine = load_engine(model.source, model.revision)
questions = [item.context for item in load_question_set(arguments.questions, get_data_directory()).items]
prompts = list(build_prompts(model, PROMPTS["qa"], questions[: arguments.limit], 0, arguments.max_new_tokens).values())
settings = SamplingSettings(
    sample_count=arguments.samples,
    temperature=0.8,
    max_new_tokens=arguments.max_new_tokens,
    stop_texts=[arguments.stop.replace("\\n", "\n")],
)
sampler = Sampler(engine, model.tokenizer, settings)
batch_size = sampler.count_batch_prompts(len(prompts[0].token_ids))
model.tokenizer.pad_token = model.tokenizer.eos_token


def run_generate_loop() -> None:
    torch.manual_seed(0)
    for batch in batched(prompts, batch_size, strict=False):
        token_ids = {"input_ids": [prompt.token_ids for prompt in batch]}
        outputs = engine.model.generate(
            **model.tokenizer.pad(token_ids, padding_side="left", return_tensors="pt").to(engine.device),
            do_sample=True,
            top_k=0,
            temperature=settings.temperature,
            num_return_sequences=settings.sample_count,
            max_new_tokens=settings.max_new_tokens,
            stop_strings=settings.stop_texts,
            tokenizer=model.tokenizer,
            pad_token_id=model.tokenizer.pad_token_id,
        )
        model.tokenizer.batch_decode(outputs, skip_special_tokens=True)


functions = {"tsplat": partial(sampler.sample_answers, prompts), "model.generate": run_generate_loop}
durations = measure_median_seconds(
    {name: partial(measure_seconds, function) for name, function in functions.items()}, arguments.rounds
)
print(f"{len(prompts)} questions, {settings.sample_count} samples each, up to {batch_size} questions in a batch")
for name, duration in durations.items():
    print(f"{name}: {duration:.1f} s")
print(f"Speedup {durations['model.generate'] / durations['tsplat']:.2f}")
