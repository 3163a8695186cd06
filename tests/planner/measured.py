"""Times that were measured on one H100, beside the planner's predictions of them.

python -m tests.planner.measured    # prints the table of docs/planning.md
"""

import math

from benchmarks.make_checkpoint import QWEN_27B
from disagg.common.layout import Layout
from disagg.common.settings import EngineConfig
from disagg.engine.startup.memory_plan import MemoryPlan
from disagg.models.loader import read_family
from disagg.planner.hardware import H100, Cluster
from disagg.planner.timing import Timing
from tests.oracle.make_slice import FIELDS, build_config

BLOCK = dict(quant_method="fp8", activation_scheme="dynamic", weight_block_size=[128, 128])
MLPS_ONLY = BLOCK | dict(modules_to_not_convert=["self_attn", "lm_head"])
ONE_OF_EIGHT = dict(
    num_hidden_layers=45, n_routed_experts=288, num_attention_heads=8, linear_num_heads=8,
    intermediate_size=1536, moe_intermediate_size=256, vocab_size=19360,
)  # fmt: skip
LLAMA = dict(
    model_type="llama", hidden_size=4096, intermediate_size=14336, num_hidden_layers=32,
    num_attention_heads=32, num_key_value_heads=8, vocab_size=128256,
    max_position_embeddings=131072,
)  # fmt: skip


def sliced(name, quantization=None, **fields):
    config = build_config(name, FIELDS[name] | fields)
    return config | dict(quantization_config=quantization) if quantization else config


def glm_5():
    whole = dict(num_hidden_layers=78, n_routed_experts=256, max_position_embeddings=202752)
    return sliced("dsa-slice", BLOCK, **whole)


def glm_flash():
    """The whole GLM-5.3-Flash, whose KDA layers and indexers stay in bf16."""
    kda = [f"layers.{n}.self_attn" for n in range(45) if n % 4 != 3]
    fp8 = BLOCK | dict(modules_to_not_convert=[*kda, "indexer", "lm_head"])
    config = sliced("glm-slice", fp8, num_hidden_layers=45, n_routed_experts=288)
    config["text_config"]["layer_types"][26] = "linear_attention"
    return config


# As for benchmarks/rank.py, whose collectives move nothing.
NO_LINKS = Cluster(H100._replace(link=math.inf), 8)
# A prompt's tokens, or a step's requests and their context. The times are in ms.
WORKLOADS = 256, 8192, 115_000, (1, 4096), (64, 4096), (4, 115_000)
_ = None
MEASURED = {
    "kimi-fp8": (
        sliced("kimi-slice", MLPS_ONLY, num_hidden_layers=27),
        {},
        (18.33, 86.31, 2643, 2.08, 14.87, 4.67),
    ),
    "dsa-fp8": (
        sliced("dsa-slice", BLOCK, n_routed_experts=256),
        dict(kv_cache_dtype="fp8"),
        (16.68, 100.6, 2013, 2.42, 16.44, 4.09),
    ),
    "glm-fp8": (
        sliced("glm-slice", MLPS_ONLY, n_routed_experts=288),
        {},
        (12.52, 71.30, 1079, 1.94, 11.05, 2.96),
    ),
    "glm-rank": (
        sliced("glm-slice", MLPS_ONLY, **ONE_OF_EIGHT),
        {},
        (20.94, 123.1, 2393, 2.83, 14.32, 4.16),
    ),
    "llama8b-fp8": (LLAMA, dict(quantization="fp8"), (5.44, 128.2, _, 3.39, 16.49, _)),
    "glm-slice": (sliced("glm-slice"), {}, (_, _, _, 2.41, 8.53, _)),
    "kimi-slice": (sliced("kimi-slice"), {}, (_, _, _, 0.97, 7.14, _)),
    "qwen-27b": (QWEN_27B, {}, (_, _, _, 18.11, _, _)),
    "glm-tp8": (glm_flash(), dict(layout=Layout(8), cluster=NO_LINKS), (_, 92.18, _, _, _, _)),
}


def timing_of(document, layout=None, cluster=None, nodes=None, **settings):
    layout, config = layout or Layout(), EngineConfig("m", **settings)
    plan, fields = MemoryPlan(document, config, 1, layout), read_family(document)[1]
    nodes = nodes or "a" * layout.ranks
    return Timing(fields, plan, cluster or Cluster(H100, 8), nodes, config.enforce_eager)


def errors(name):
    """Each prediction over its measurement, less 1."""
    document, settings, figures = MEASURED[name]
    timing = timing_of(document, **settings)

    def ms(case):
        first_token = isinstance(case, int)
        return 1e3 * (
            timing.prefill(case).first_token if first_token else timing.step_seconds(*case)
        )

    return [x and ms(case) / x - 1 for case, x in zip(WORKLOADS, figures, strict=True)]


def row(name, errors):
    cells = ("" if x is None else f"{round(100 * x):+}% " for x in errors)
    return f"| {name} |" + "".join(f" {cell}|" for cell in cells)


if __name__ == "__main__":
    print("\n".join(row(name, errors(name)) for name in MEASURED))
