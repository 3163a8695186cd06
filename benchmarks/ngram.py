"""Counts the tokens that a step gives with n-gram drafts, in a trained model's greedy replies.

python benchmarks/ngram.py [MODEL] [--drafts 3]
"""

import argparse
import colorsys
import inspect
import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).parents[1])  # or kernels.py here would hide a package of that name

from transformers import AutoTokenizer

from disagg.common import hub
from disagg.common.settings import EngineConfig
from disagg.engine.request import Request, Sampled
from disagg.engine.startup.builder import start_engine

NEW_TOKENS = 128
EDIT = "Rename the function to `convert`, and write it out in full.\n\n```python\n{}```"
TASKS = {
    "code edits": [
        EDIT.format(inspect.getsource(function))
        for function in (colorsys.rgb_to_hls, colorsys.hsv_to_rgb, colorsys.yiq_to_rgb)
    ],
    "prose": ["Why is the sky blue?", "Write a short story about a lighthouse."],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--drafts", type=int, default=3)
    args = parser.parse_args()
    folder = hub.locate(args.model)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    config = EngineConfig(args.model, speculative_tokens=args.drafts, max_seqs=1, cache_tokens=2048)
    engine, _ = start_engine(config, folder)
    for kind, texts in TASKS.items():
        steps = tokens = 0
        for text in texts:
            messages = [{"role": "user", "content": text}]
            prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)[
                "input_ids"
            ]
            stop = frozenset([tokenizer.eos_token_id])
            engine.scheduler.add(
                request := Request(prompt, len(prompt), NEW_TOKENS, stop_tokens=stop)
            )
            while engine.scheduler.admitted or engine.scheduler.waiting:
                for events in engine.step():
                    steps += any(isinstance(event, Sampled) for _, event in events)
            tokens += request.output_length
        print(f"{kind}: {tokens} tokens in {steps} steps, {tokens / steps:.2f} a step")


if __name__ == "__main__":
    main()
