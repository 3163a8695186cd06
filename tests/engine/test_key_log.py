"""The log of the keys that a prefix cache stores and evicts."""

import random

from disagg.kv_cache.key_log import KeyLog
from disagg.kv_cache.shared_allocator import SharedAllocator


def test_a_reader_that_joins_at_any_time_knows_what_some_tier_holds():
    rng, log, tiers = random.Random(0), KeyLog(), [SharedAllocator(4), SharedAllocator(9)]
    keys = [bytes([n]) for n in range(20)]
    for tier in tiers:
        log.attach(tier)
    for _ in range(20):
        with log.follow() as read:
            known = set()
            for _ in range(20):
                for _ in range(rng.randrange(30)):
                    tier = rng.choice(tiers)
                    units = tier.take(1)
                    tier.publish(rng.choice(keys), *units)
                    tier.release(units)
                    tier.withdraw(tier.find_run([rng.choice(keys)]))
                for key, stored in read().items():
                    assert stored != (key in known)
                    known ^= {key}
                assert known == {k for k in keys if any(t.find(k) is not None for t in tiers)}
