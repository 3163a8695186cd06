"""Real Ray actors and real gRPC, against transformers."""

from concurrent.futures import ThreadPoolExecutor

from tests.oracle import tiny_models
from tests.oracle.tiny_models import assert_completion_matches, prompt
from tests.support.families import every_family
from tests.support.service import serving, wait_for

# Around the indexer's pool (4), top-k (16), the page (32), the chunk (40) and KDA's chunk (64).
LENGTHS = [1, 2, 3, 4, 5, 15, 16, 17, 19, 20, 21, 31, 32, 33, 39, 40, 41, 63, 64, 65, 81, 131]
QUICK = "glm5_next", "kimi_linear"  # between them, KDA and both sparse and dense MLA


@every_family(QUICK)
def test_concurrent_prompts_around_every_boundary(checkpoint, family):
    folder, prompts = checkpoint(family), [prompt(length) for length in LENGTHS]
    flags = "--page-size", 32, "--chunk-size", 40, "--device", "cpu"
    with serving(folder, *flags) as service, ThreadPoolExecutor(len(prompts)) as pool:
        options = dict(temperature=0, max_tokens=10, logprobs=10)
        completions = list(pool.map(lambda p: service.client.generate(p, **options), prompts))
        workers = service.workers
        wait_for(
            lambda: not any(w["pages_in_use"] or w["slots_in_use"] for w in workers().values())
        )
        assert len({service.process.pid, *(w["pid"] for w in workers().values())}) == 3
    oracle = tiny_models.load(folder)
    for tokens, completion in zip(prompts, completions, strict=True):
        usage = completion.usage
        assert (usage.transferred_tokens, usage.completion_tokens) == (len(tokens), 10)
        assert_completion_matches(oracle, tokens, completion)
