"""What crosses from the host's latents to the device. A needless fetch would change no output."""

import pytest
import torch

from disagg.common.errors import ConfigError
from disagg.kv_cache.pools import CachePools
from disagg.models.layers.host_cache import _staged
from disagg_kernels.host_cache import OLDEST
from disagg_kernels.indexer import Selection
from tests.oracle.tiny_models import FAMILIES, prompt
from tests.support.engines import make_engine, request, run


@pytest.fixture
def engine(checkpoint):
    return make_engine(checkpoint("glm_moe_dsa"), host_cache_gib=1, max_seqs=2)


def test_a_row_is_fetched_once_and_placed_once_for_each_indexer(engine):
    """Within top-k, where the four decoding steps select all of their 6, 7, 8 and 9 rows."""
    indexers = FAMILIES["glm_moe_dsa"]["indexer_types"].count("full")
    run(engine, [request(prompt(5), 5)])
    assert engine.runner.cache.device_buffer.totals.tolist() == [
        indexers * (6 + 7 + 8),
        indexers * 9,
    ]


def test_a_slot_forgets_its_own_rows_only(engine):
    device_buffer = engine.runner.cache.device_buffer
    tags, ages, _ = device_buffer.of(0)[0]
    tags[:], ages[:] = 5, 0
    device_buffer.forget(1)
    assert (tags[1] == -1).all() and (ages[1] == OLDEST).all()
    assert (tags[0] == 5).all() and (ages[0] == 0).all()


def test_more_places_than_a_hint_can_name_are_refused(engine):
    cache = engine.runner.cache
    with pytest.raises(ConfigError, match="lower --speculative-tokens"):
        CachePools(cache.layout, 1, 1, cache.device, queries=1 << 15)


def test_a_staged_selection_names_the_same_latents_and_keeps_its_gaps():
    cache, pages = torch.randn(5, 16, 3), torch.tensor([3, 0, 4], dtype=torch.int32)
    rows = torch.tensor([[50, -1, 0, 79, 15]], dtype=torch.int32)
    staged, selection = _staged(cache, pages, Selection(rows, torch.tensor([5])))
    assert selection.rows.tolist() == [[2, -1, 16, 47, 31]]
    assert staged.equal(cache[pages])
