"""Times the steps of plain requests while others in their batch are held to a JSON Schema.

python benchmarks/structured_output.py MODEL [--batch N ...] [--constrained N ...] [--json FILE]

A model with no tokenizer, such as a slice with random weights, is given a made-up one of its size.
"""

import argparse
import json
import string
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

sys.path[0] = str(Path(__file__).parents[1])  # as a script, it would not find its own package

from disagg.common import hub
from disagg.common.settings import EngineConfig
from disagg.engine.engine import Engine
from disagg.engine.request import Failed, Request, SamplingParams
from disagg.engine.startup.builder import start_engine
from disagg.gateway.chat.grammars.schemas import json_rule
from disagg.worker.grammars import Grammars

SETTLING_STEPS = 16
# A list too long to end while it is timed. A pattern makes the library try every token in turn.
ITEMS = {
    "records": {
        "type": "object",
        "properties": {
            "name": {"type": "string", "maxLength": 40},
            "age": {"type": "integer", "minimum": 0, "maximum": 150},
            "kind": {"enum": ["person", "company"]},
        },
        "required": ["name", "age", "kind"],
        "additionalProperties": False,
    },
    "text": {"type": "string"},
    "pattern": {"type": "string", "pattern": "^([a-z]+ ?){1,200}$"},
}


def made_up_grammars(vocab_size: int) -> Grammars:
    """Every byte, then random words with and without a leading space, then the end."""
    rng, letters = np.random.default_rng(0), list(string.ascii_lowercase)
    tokens = dict.fromkeys(sorted(pre_tokenizers.ByteLevel.alphabet()))
    while len(tokens) < vocab_size - 1:
        tokens["Ġ" * rng.integers(2) + "".join(rng.choice(letters, rng.integers(2, 9)))] = None
    tokenizer = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save(f"{folder}/tokenizer.json")
        Path(folder, "config.json").write_text(json.dumps({"eos_token_id": len(tokens)}))
        return Grammars.read(Path(folder), vocab_size)


def measure(
    engine: Engine, grammars: Grammars, args: argparse.Namespace, item: str, batch: int, count: int
) -> tuple[float, float]:
    """A plain request's milliseconds a token, and the share of its tokens that the others get."""
    grammar = "start: " + json_rule({"type": "array", "items": ITEMS[item], "minItems": 10_000})
    size = batch, args.context
    prompts = np.random.default_rng(0).integers(engine.runner.model.vocab_size, size=size).tolist()
    most = batch * args.context // engine.chunk_size + 4 * SETTLING_STEPS + args.steps
    requests = [
        Request(prompt, args.context, most, SamplingParams(temperature=1, seed=n))
        for n, prompt in enumerate(prompts)
    ]
    for request in requests[:count]:
        request.grammar_state = grammars.compile(grammar, [])
    for request in requests:
        engine.scheduler.add(request)

    def run_until(tokens: int) -> int:
        while requests[-1].output_length < tokens:
            for events in engine.step():
                assert not any(isinstance(event, Failed) for _, event in events)
        return sum(request.output_length for request in requests[:count])

    before, began = run_until(SETTLING_STEPS), time.perf_counter()
    tokens = run_until(SETTLING_STEPS + args.steps) - before
    seconds = time.perf_counter() - began
    for request in requests:
        engine.scheduler.remove(request)
    list(engine.step())
    return 1e3 * seconds / args.steps, tokens / max(count * args.steps, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--batch", type=int, nargs="+", default=[64])
    parser.add_argument("--constrained", type=int, nargs="+", default=[1, 8, 32])
    parser.add_argument("--context", type=int, default=512)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", type=Path, help="write {case: ratio of step times} here")
    args = parser.parse_args()
    cases = [(batch, count) for batch in args.batch for count in args.constrained if count < batch]
    if not cases:
        parser.error("--constrained must leave a plain request in the batch")

    folder = hub.locate(args.model)
    config = EngineConfig(args.model, max_seqs=max(args.batch), no_prefix_cache=True)
    engine, _ = start_engine(config, folder)
    model, ratios = engine.runner.model, {}
    if (folder / "tokenizer.json").exists():
        grammars = Grammars.read(folder, model.vocab_size)
    else:
        grammars = made_up_grammars(model.vocab_size)
    device = torch.cuda.get_device_name() if model.device.type == "cuda" else "CPU"
    print(f"{device}; {model.vocab_size} tokens in the vocabulary")
    for item in ITEMS:
        for batch, count in cases:
            runs = [  # in turn, so that a drift in the machine's speed falls on both
                [measure(engine, grammars, args, item, batch, n) for n in (0, count)]
                for _ in range(args.repeats)
            ]
            (plain, _), (mixed, pace) = np.median(runs, axis=0)
            ratios[f"{item}_{count}_of_{batch}"] = ratio = median(b[0] / a[0] for a, b in runs)
            print(
                f"{item}, {count} of {batch}: a step of {plain:.2f} ms takes {mixed:.2f} "
                f"({ratio:.3f} times); they are in {pace:.0%} of steps",
                flush=True,
            )
    if args.json:
        args.json.write_text(json.dumps(ratios, indent=1))


if __name__ == "__main__":
    main()
