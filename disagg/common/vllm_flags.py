"""The flags of `vllm serve` that are no settings here. `make settings` lists them in docs/vllm.md.

A flag is written as on a command line: `X` follows one that takes a value, and `X...` several.
"""

from typing import NamedTuple


class Rule(NamedTuple):
    flags: str
    text: str
    harmless: tuple[str, ...] = ()  # of a refused flag: values that ask for what happens anyway


# Each with the setting that it gives.
RENAMED = {
    "--port X": "http_port",
    "--uds X": "http_socket",
    "--ssl-certfile X": "tls_cert",
    "--ssl-keyfile X": "tls_key",
    "--tensor-parallel-size X": "tensor_parallel",
    "--pipeline-parallel-size X": "pipeline_parallel",
    "--data-parallel-size X": "data_parallel",
    "--enable-expert-parallel": "expert_parallel",
    "--max-num-seqs X": "max_seqs",
    "--max-num-batched-tokens X": "chunk_size",
    "--block-size X": "page_size",
    "--device-memory-utilization X": "gpu_memory_utilization",
    "--speculative-config X": "speculative_tokens",
    "--spec-tokens X": "speculative_tokens",
    "--enable-prefix-caching": "no_prefix_cache",
    "--enable-log-requests": "no_request_log",
    "--disable-log-requests": "no_request_log",
    "--shutdown-timeout X": "drain_seconds",
}
SHORT = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-dcp": "--decode-context-parallel-size",
    "-pcp": "--prefill-context-parallel-size",
    "-dpl": "--data-parallel-size-local",
    "-q": "--quantization",
    "-sc": "--speculative-config",
    "-cc": "--compilation-config",
    "-ac": "--attention-config",
    "-O": "--optimization-level",
}

# fmt: off
# None of these changes what a request returns, or who may send one.
IGNORED = [
    Rule("--code-revision X --model-impl X",
         "models are built in, and a prompt encoder is the checkpoint's own"),
    Rule("--enable-auto-tool-choice", "the model may always choose to call a tool"),
    Rule("--tokenizer-mode X", "the tokenizer and the prompt format are found from the model"),
    Rule("--chat-template-content-format X", "the template always gets content as a string"),
    Rule("--enable-chunked-prefill --long-prefill-token-threshold X --max-num-partial-prefills X",
         "prefill is always chunked, by --chunk-size"),
    Rule("--async-scheduling --num-scheduler-steps X --stream-interval X",
         "scheduling and streaming adapt to the load"),
    Rule("--scheduling-policy X", "requests are always served by priority, then by arrival"),
    Rule("--attention-backend X --moe-backend X --linear-backend X --mamba-backend X "
         "--kda-prefill-backend X --kda-decode-backend X --attention-config X --kernel-config X "
         "--enable-flashinfer-autotune",
         "these are vLLM's kernels; choose ours with --kernels or --kernel"),
    Rule("--compilation-config X --optimization-level X --performance-mode X "
         "--max-cudagraph-capture-size X --cudagraph-capture-sizes X... --max-seq-len-to-capture X",
         "short steps run as CUDA graphs, unless --enforce-eager is given"),
    Rule("--distributed-executor-backend X --data-parallel-backend X --data-parallel-size-local X "
         "--data-parallel-address X --data-parallel-rpc-port X --master-addr X --master-port X",
         "Ray places every rank; --ray-address joins a cluster"),
    Rule("--all2all-backend X --disable-custom-all-reduce --enable-dbo --enable-eplb "
         "--eplb-config X --enable-ep-weight-filter",
         "collectives and the placement of experts have no such option"),
    Rule("--decode-context-parallel-size X --prefill-context-parallel-size X",
         "a request's KV cache is not divided by position; --data-parallel gives more room"),
    Rule("--kv-transfer-config X",
         "one `disagg serve --prefill N --decode M` runs both roles, with no connector or proxy"),
    Rule("--swap-space X --kv-offloading-size X --kv-offloading-backend X",
         "prefixes and preempted requests go to host memory, which --prefix-cache-host-gib sizes"),
    Rule("--disable-hybrid-kv-cache-manager --mamba-cache-mode X --mamba-cache-dtype X "
         "--mamba-ssm-cache-dtype X --mamba-block-size X",
         "recurrent state is kept in float32; --state-checkpoints sizes its prefix cache"),
    Rule("--prefix-caching-hash-algo X", "the prefix cache has one hash function"),
    Rule("--language-model-only --limit-mm-per-prompt X --mm-encoder-tp-mode X "
         "--mm-encoder-attn-backend X --mm-processor-cache-gb X --mm-processor-cache-type X "
         "--mm-processor-kwargs X --media-io-kwargs X --allowed-local-media-path X "
         "--skip-mm-profiling",
         "only the language model is loaded"),
    Rule("--safetensors-load-strategy X --model-loader-extra-config X --use-tqdm-on-load",
         "weights have one loader"),
    Rule("--structured-outputs-config X --guided-decoding-backend X",
         "structured output always uses llguidance"),
    Rule("--max-logprobs X", "a request may ask for up to 1024"),
    Rule("--enable-prompt-tokens-details", "usage always counts cached tokens"),
    Rule("--api-server-count X", "add gateways with `disagg gateway`"),
    Rule("--disable-log-stats --disable-uvicorn-access-log --uvicorn-log-level X --log-level X "
         "--max-log-len X --disable-fastapi-docs",
         "the log has only --log-format and --no-request-log"),
]

_ONE_COMMAND = "start Ray on every node, and run one `disagg serve --ray-address ADDRESS`"
REFUSED = [
    Rule("--nnodes X", _ONE_COMMAND, ("1",)),
    Rule("--node-rank X --data-parallel-rank X --data-parallel-start-rank X --headless "
         "--data-parallel-hybrid-lb --data-parallel-external-lb", _ONE_COMMAND, ("0",)),
    Rule("--load-format X", "weights are read from safetensors files; --dry-run needs none",
         ("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer")),
    Rule("--spec-method X", "only mtp is implemented; leave the flag out", ("mtp",)),
    Rule("--spec-model X", "draft tokens come from the MTP layer or n-grams; leave the flag out"),
    Rule("--enable-lora --lora-modules X... --max-loras X --max-lora-rank X",
         "merge the adapter into the checkpoint"),
    Rule("--runner X --task X --convert X", "only text generation is served; leave the flag out",
         ("auto", "generate", "none")),
    Rule("--cpu-offload-gb X", "weights stay on the GPUs; use more, or --quantization fp8", ("0",)),
    Rule("--kv-cache-memory-bytes X --num-gpu-blocks-override X",
         "size the KV cache with --cache-tokens or --gpu-memory-utilization"),
    Rule("--rope-scaling X --rope-theta X --hf-config-path X", "give the keys in --hf-overrides"),
    Rule("--skip-tokenizer-init", "leave the flag out; prompts may be token ids anyway"),
    Rule("--hf-token X", "set HF_TOKEN in the environment of every node"),
    Rule("--logprobs-mode X", "log-probabilities are the model's own; leave the flag out",
         ("raw_logprobs",)),
    Rule("--ssl-ca-certs X --ssl-cert-reqs X --ssl-ciphers X --root-path X --middleware X",
         "do this in a reverse proxy in front of the gateway"),
    Rule("--tool-parser-plugin X --reasoning-parser-plugin X --logits-processors X... "
         "--worker-cls X --scheduler-cls X", "there are no plugins; leave the flag out"),
    Rule("--enable-sleep-mode", "free GPUs with `disagg scale`"),
]
# fmt: on
