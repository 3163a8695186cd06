"""`disagg generate`."""

import sys
from typing import Annotated

import grpc
from typer import Argument, Option

from disagg.cli import options
from disagg.cli.address import grpc_target
from disagg.client import Client, Prompt, RequestError
from disagg.common.errors import DisaggError
from disagg.common.metrics import STAGES
from disagg.v1.inference_pb2 import Finish


def generate(
    prompt: Annotated[str, Argument(help="What to say; - reads standard input.")],
    address: options.AnyAddress = None,
    raw: Annotated[bool, Option("--raw", help="Continue the text, with no chat template.")] = False,
    tokens: Annotated[bool, Option("--tokens", help="Read and print token ids.")] = False,
    system: Annotated[str | None, Option(help="A system message.")] = None,
    max_tokens: Annotated[int | None, Option(min=1, help="Default: until it ends.")] = None,
    temperature: Annotated[float | None, Option(help="0 is greedy. Default: the model's.")] = None,
    top_p: float | None = None,
    top_k: Annotated[int | None, Option(min=0)] = None,
    seed: Annotated[int | None, Option(min=0)] = None,
    stop: Annotated[list[str] | None, Option(help="End at this string. Repeatable.")] = None,
    request_id: Annotated[str | None, Option(help="Its name in the logs.")] = None,
    api_key: options.ApiKey = None,
    tls: options.Tls = False,
    tls_ca: options.TlsCa = None,
) -> None:
    """Stream one reply from a running service."""
    text = sys.stdin.read() if prompt == "-" else prompt
    if raw + tokens + (system is not None) > 1:
        raise DisaggError("give only one of --raw, --tokens and --system")
    target = grpc_target(address, tls, tls_ca)
    try:
        client = Client(target.address, api_key=api_key, tls=target.tls)
    except (OSError, ValueError) as error:
        raise DisaggError(str(error)) from None
    with client:
        stream = client.stream(
            _token_ids(text) if tokens else text if raw else _chat(system, text),
            max_tokens=max_tokens,
            temperature=temperature,
            top_p=top_p,
            top_k=top_k,
            seed=seed,
            stop=stop,
            request_id=request_id,
        )
        try:
            for response in stream:
                shown = "".join(f"{t} " for t in response.token_ids) if tokens else response.text
                print(shown, end="", flush=True)
        except RequestError as error:
            down = error.code == grpc.StatusCode.UNAVAILABLE
            raise DisaggError(f"{target.address} is unavailable: " * down + error.message) from None
        except ValueError as error:  # a number too large for its field
            raise DisaggError(str(error)) from None
    print(flush=True)
    print(summary(response.finish), file=sys.stderr)


def summary(finish: Finish) -> str:
    usage = finish.usage
    stages = ", ".join(f"{stage} {1e3 * finish.stage_seconds[stage]:.1f} ms" for stage in STAGES)
    return (
        f"{usage.prompt_tokens} tokens in ({usage.transferred_tokens} transferred), "
        f"{usage.completion_tokens} out; {stages}"
    )


def _chat(system: str | None, text: str) -> Prompt:
    turns = {"system": system, "user": text}
    return [dict(role=role, content=said) for role, said in turns.items() if said is not None]


def _token_ids(text: str) -> list[int]:
    words = text.replace(",", " ").split()
    if not all(word.isdecimal() for word in words):
        raise DisaggError("with --tokens, the prompt is whole numbers between spaces or commas")
    return [int(word) for word in words]
