"""Times detokenizing and parsing, for short and long replies of the kinds that are hardest to read.

python benchmarks/parsing.py [--tokens SHORT LONG] [--formats NAME ...]

A token is one byte, or a marker. Each format runs with its markers as tokens, and as plain text.
"""

import argparse
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import tokenizers

sys.path[0] = str(Path(__file__).parents[1])  # as a script, it would not find its own package

from disagg.gateway.chat import formats
from disagg.gateway.chat.formats.base import Call, ReplyFormat
from disagg.gateway.chat.reply_parser import ParserOptions, ReplyParser
from disagg.gateway.chat.reply_text import ReplyText
from disagg.tokenizer.tokenizer import Tokenizer
from disagg.v1.inference_pb2 import GenerateResponse
from tests.support.replies import tokens_of

FORMATS = {name: fmt for name, fmt in vars(formats).items() if isinstance(fmt, ReplyFormat)}
TOOLS = {"save": {"properties": {"text": {"type": "string"}}}}
STOPS = ["\n\nUser:", "    x"]


def replies(fmt: ReplyFormat) -> dict[str, tuple[str, str]]:
    """Each kind of reply, as its start and the text that it then repeats."""
    call = fmt.write_calls([Call("save", {"text": "VALUE"})])
    start, end = call.split("VALUE")
    return {
        "Prose": ("", "Some words. "),
        "U+FFFD": ("", "\ufffd"),
        "Spaces": ("", " "),
        "One long argument": (start, "Some words. "),
        "Calls, with text between": ("", call + "x"),
        "Calls inside open reasoning": (fmt.think_open, call),
        "Calls inside an argument": (start, call),
        "Starts of calls": ("", start),
        "Ends of calls": (start, end),
        "Calls that lack a closing tag": ("", start + fmt.tail + fmt.call_close),
    }


def byte_tokenizer(markers: list[str]) -> Tokenizer:
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    made = tokenizers.Tokenizer(tokenizers.models.BPE({c: n for n, c in enumerate(alphabet)}, []))
    made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = tokenizers.decoders.ByteLevel()
    made.add_special_tokens(markers)
    with tempfile.NamedTemporaryFile() as file:
        made.save(file.name)
        return Tokenizer(Path(file.name))


def microseconds(fmt: ReplyFormat, tokenizer: Tokenizer, tokens: list[int]) -> float:
    """The CPU time for each token, streamed one at a time."""
    parser = ReplyParser(fmt, ParserOptions(TOOLS, stream_calls=True), tokenizer.control)
    text, began = ReplyText(tokenizer, [], STOPS, parser), time.process_time()
    for token in tokens:
        text.push(token)
        text.write(GenerateResponse())
    text.flush()
    text.write(GenerateResponse())
    return 1e6 * (time.process_time() - began) / len(tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs=2, default=[4096, 65536])
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    args = parser.parse_args()
    runs = defaultdict(list)
    for name in args.formats:
        fmt = FORMATS[name]
        for tokenizer in map(byte_tokenizer, ([], tokens_of(name, fmt))):
            for kind, texts in replies(fmt).items():
                start, unit = (tokenizer.encode(text, False).ids for text in texts)
                _, short, long = (  # the first run compiles the patterns
                    microseconds(fmt, tokenizer, start + unit * (1 + count // len(unit)))
                    for count in (256, *args.tokens)
                )
                runs[kind].append((long, short, name))
    print("Microseconds a token at {} and {} tokens, in the slowest format".format(*args.tokens))
    for kind, times in runs.items():
        long, short, name = max(times)
        growth = max(long / short for long, short, _ in times)
        print(f"{kind:30} {short:6.1f} {long:6.1f}  {name:13} in any, at most {growth:.2f} times")


if __name__ == "__main__":
    main()
