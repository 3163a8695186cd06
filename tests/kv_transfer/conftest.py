"""A hybrid model, and a request that is checked against its oracle."""

import pytest

from tests.oracle import tiny_models
from tests.oracle.tiny_models import assert_completion_matches
from tests.support.fleet import GREEDY
from tests.support.kv_transfer import PROMPT


@pytest.fixture
def folder(checkpoint):
    return checkpoint("glm5_next")


@pytest.fixture
def check(folder):
    oracle = tiny_models.load(folder)

    async def generate_and_check(fleet, transferred=True, tokens=PROMPT):
        completion = await fleet.client.generate(tokens, **GREEDY)
        assert len(completion.token_ids) == GREEDY["max_tokens"]
        assert completion.usage.transferred_tokens == len(tokens) * transferred
        assert_completion_matches(oracle, tokens, completion)
        return completion

    return generate_and_check
