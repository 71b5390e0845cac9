"""Times an exported detector on new items, against the model's forward pass over the same token trees."""

from functools import partial

import tsplat
from common import create_parser, load_test_items, measure_median_seconds, measure_seconds
from tsplat.model.prompts import TreeBuilder

argument_parser = create_parser(__doc__)
argument_parser.add_argument("detector", help="a directory from `tsplat export`")
argument_parser.add_argument("--dataset", default="arc-challenge")
argument_parser.add_argument("--limit", type=int, default=60)
argument_parser.add_argument("--per", nargs="*", default=[], choices=("step", "token"))
arguments = argument_parser.parse_args()
detector = tsplat.load_detector(arguments.detector)
items = load_test_items(arguments.dataset, arguments.limit)
trees = sorted(TreeBuilder(detector.model.tokenizer, detector.settings.template).build(items), key=len)
functions = {"forward": partial(detector.engine.run, trees, [])}
for per in (None, *arguments.per):
    functions[f"score per {per or 'answer'}"] = lambda per=per: list(detector.score_items(items, per))
durations = measure_median_seconds(
    {name: partial(measure_seconds, function) for name, function in functions.items()}, arguments.rounds
)
for name, duration in durations.items():
    print(f"{name}: {duration:.2f} s, ratio {duration / durations['forward']:.2f}")
