"""`disagg demo`."""

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from disagg.cli.generate import summary
from disagg.client import AsyncClient
from disagg.common.settings import ServeConfig

if TYPE_CHECKING:
    from disagg.gateway.server import Gateway

QUESTIONS = ("What is the capital of France?", "Name one thing to see there, in a sentence.")


def demo(
    model: Annotated[str, Option(help="A chat model.")] = "HuggingFaceTB/SmolLM2-135M-Instruct",
) -> None:
    """Chat with a small model through both workers, then verify a tiny KDA + sparse-MLA one."""
    from disagg.launcher.service import run_service

    print(f"== Serving {model} with a prefill worker and a decode worker", flush=True)
    run_service(ServeConfig(model, grpc_port=0, http_port=0), _chat)

    from disagg.models.toy import write_toy_model
    from disagg.verify.compare import run_verification

    print("\n== Verifying a tiny random KDA + sparse-MLA model (glm5_next)", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        write_toy_model(Path(folder))
        if not run_verification(ServeConfig(folder, grpc_port=0, http_port=0)):
            raise Exit(1)


async def _chat(gateway: "Gateway") -> None:
    from disagg.bench.advice import read_counters
    from disagg.gateway.api.status import Exposition

    messages = []
    async with AsyncClient(gateway.grpc_address) as client:
        for question in QUESTIONS:
            messages.append({"role": "user", "content": question})
            print(f"\n> {question}", flush=True)
            reply = ""
            async for response in client.stream(messages, temperature=0, max_tokens=80):
                reply += response.text
                print(response.text, end="", flush=True)
            messages.append({"role": "assistant", "content": reply})
            print(f"\n  [{summary(response.finish)}]")
    counters = read_counters((await Exposition(gateway.core).text()).decode())
    moved = sum(value for (kind, _), value in counters.items() if kind == "bytes")
    print(f"\n{moved:,.0f} bytes of cache moved from the prefill worker to the decode worker")
