"""Damages the raw bytes of a transfer. The reader must refuse it, or end with exactly the sender's
cache and token; either way it may write to no page but its own."""

import asyncio
import contextlib
import random
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
import torch

from disagg.common import rpc
from disagg.kv_cache.parts import CacheLayout, CachePart
from disagg.kv_cache.pools import CachePools
from disagg.kv_transfer.checksum import EventChecksum
from disagg.kv_transfer.copier import STAGING_BYTES, Copier
from disagg.kv_transfer.errors import TransferError
from disagg.kv_transfer.manifest import CacheLocation, manifest_of
from disagg.kv_transfer.pull import pull
from disagg.kv_transfer.transports import grpc_transport
from disagg.v1.inference_pb2 import TokenLogprobs
from disagg.v1.worker_pb2 import (
    FirstToken,
    Job,
    Pool,
    PrefillEvent,
    PrefillRequest,
    ReadRequest,
    Ready,
)

CPU = torch.device("cpu")
# Rows of equal size in all three, so that a frame of one would fit another.
PARTS = [
    CachePart("keys", (1,), torch.float32, 1),
    CachePart("values", (1,), torch.float32, 1),
    CachePart("state", (8,), torch.float32, None),
]
LAYOUT = CacheLayout([(layer, part) for layer in (0, 1) for part in PARTS], page_size=4)
REQUEST = PrefillRequest(job=Job(tokens=range(9), prompt_length=9, max_tokens=4, logprobs=1))
TOKEN = FirstToken(id=77, logprobs=TokenLogprobs(logprob=-1, top_ids=[77], top_logprobs=[-1]))
SOURCE, TARGET = CacheLocation([0, 1, 2], 0, 0), CacheLocation([4, 1, 3], 1, 0)
POOL = Pool(id=b"pool", pages=7, states=2)


def events(change=lambda manifest: None):
    manifest = manifest_of(LAYOUT, SOURCE, [POOL], cached_tokens=0)
    change(manifest)
    sent = dict(manifest=manifest), dict(ready=Ready(pages=2)), dict(first_token=TOKEN)
    return [EventChecksum(REQUEST).encode(PrefillEvent(**event)) for event in sent]


class Replay:
    """Stands for the channel and the call."""

    def __init__(self, messages):
        self._messages = iter(messages)

    def stream_stream(self, *arguments):
        return lambda: self

    async def read(self):
        return next(self._messages, grpc.aio.EOF)

    async def write(self, *request):
        pass

    done_writing = write

    def cancel(self):
        pass


class Transfer:
    """The real two ends, with no socket between them."""

    def __init__(self, monkeypatch):
        source = CachePools(LAYOUT, POOL.pages, POOL.states, CPU)
        self._target, self._expected = (CachePools(LAYOUT, 6, 3, CPU) for _ in range(2))
        self._own = []
        for part, held, expected in zip(PARTS, source.tensors, self._expected.tensors, strict=True):
            theirs, ours = (end.pages if part.paged else [end.slot] for end in (SOURCE, TARGET))
            held.copy_(1 + torch.arange(held.numel()).view_as(held) + 1000 * len(self._own))
            expected.zero_()[:, ours] = held[:, theirs]
            self._own.append(expected != 0)
        self.memory, self.end = (
            grpc_transport.MemoryService(Copier(source), POOL.id),
            source.map.nbytes,
        )
        monkeypatch.setattr(grpc_transport, "FRAME_BYTES", 32)
        monkeypatch.setattr(grpc_transport, "CONNECTIONS", 1)
        connection = SimpleNamespace(call=self._read, close=lambda: None)
        monkeypatch.setattr(rpc, "Connection", lambda *arguments: connection)
        self._source, self._copier = grpc_transport.GrpcSource(POOL, None), Copier(self._target)

    def _read(self, message, timeout):
        try:
            return self._frames(list(self.memory.read(self._request(message))))
        except rpc.CallError as error:
            raise TransferError("corrupt", str(error)) from None

    async def accepts(self, messages=None, frames=list, request=bytes, asked=REQUEST):
        self._frames, self._request = frames, request
        tensors = [tensor.zero_() for tensor in self._target.tensors]
        senders = SimpleNamespace(
            copier=self._copier,
            shard=0,
            channels=SimpleNamespace(to=lambda _: Replay(messages or events())),
            source=lambda *arguments: contextlib.nullcontext(self._source),
        )

        async def on_first_token(token, cached_tokens):  # it goes out at once
            assert token == TOKEN

        try:
            await pull(
                senders, lambda *_: [], "peer", asked, TARGET, lambda *_: None, on_first_token
            )
        except TransferError as error:
            assert error.reason == "corrupt"
            return False
        finally:
            assert not any(t[~own].any() for t, own in zip(tensors, self._own, strict=True))
        assert all(map(torch.equal, tensors, self._expected.tensors))
        return True


@pytest.fixture
def run(monkeypatch):
    async def prepared(test):
        transfer = Transfer(monkeypatch)
        assert await transfer.accepts()
        await test(transfer)

    return lambda test: asyncio.run(prepared(test))


def mutated(rng, messages):
    messages, at = list(messages), rng.randrange(len(messages))
    message = bytearray(messages[at])
    place = rng.randrange(len(message) + 1)
    match rng.randrange(8):
        case 0:
            message[place : place + 1] = rng.randbytes(1)
        case 1:
            message[place:place] = rng.randbytes(rng.randint(1, 9))
        case 2:
            del message[place : place + rng.choice([1, 4, 999])]
        case 3:
            message[place:] = rng.choice(messages)[rng.choice([0, place]) :]
        case 4:
            message = rng.choice([b"", b"\x1a", b"\x22", b"\x32"]) + rng.randbytes(rng.randrange(9))
        case 5:
            return messages[:at] + messages[at + rng.choice([1, 99]) :] or [b""]
        case 6:
            messages.insert(rng.randrange(len(messages)), messages.pop(at))
            return messages
        case 7:
            messages.insert(rng.randrange(len(messages)), messages[at])
            return messages
    messages[at] = bytes(message)
    return messages


def flip(message, bit):
    flipped = bytearray(message)
    flipped[bit // 8 % len(message)] ^= 1 << bit % 8
    return bytes(flipped)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("rounds", [200, pytest.param(5_000, marks=pytest.mark.slow)])
def test_random_damage(run, seed, rounds):
    async def test(transfer):
        rng, accepted = random.Random(seed), 0
        for _ in range(rounds):
            damage = rng.choice(
                [
                    dict(messages=mutated(rng, mutated(rng, events()))),
                    dict(frames=lambda frames: mutated(rng, frames)),
                    dict(request=lambda message: mutated(rng, [message])[0]),
                ]
            )
            accepted += await transfer.accepts(**damage)
        assert 0 < accepted < rounds / 2  # some changes are harmless, such as repeated news

    run(test)


def test_every_single_bit_of_the_events_a_frame_and_a_read(run):
    async def test(transfer):
        messages = events()
        for at, message in enumerate(messages):
            for bit in range(8 * len(message)):
                damaged = [*messages[:at], flip(message, bit), *messages[at + 1 :]]
                assert not await transfer.accepts(damaged)
        for bit in range(8 * 46):
            assert not await transfer.accepts(frames=lambda f, n=bit: [flip(f[0], n), *f[1:]])
            assert not await transfer.accepts(request=lambda m, n=bit: flip(m, n))

    run(test)


@pytest.mark.parametrize(
    "lie",
    [
        lambda manifest: manifest.pages.append(3),
        lambda manifest: manifest.pages.__setitem__(1, POOL.pages),
        lambda manifest: setattr(manifest, "slot", POOL.states),
        lambda manifest: manifest.parts.pop(),
        lambda manifest: manifest.pools.pop(),
        lambda manifest: setattr(manifest.parts[0], "row_bytes", 32),
        lambda manifest: manifest.pools[0].MergeFrom(Pool(host_offset=1 << 40, host_part=99)),
        lambda manifest: manifest.pools[0].MergeFrom(Pool(host_offset=1 << 40, file={"pid": 0})),
    ],
)
def test_manifests_whose_checksums_are_right_and_whose_claims_are_not(run, lie):
    async def test(transfer):
        assert not await transfer.accepts(events(lie))

    run(test)


def test_a_read_stays_inside_the_pool_and_the_staging_buffer(run):
    async def test(transfer):
        end, most = transfer.end, STAGING_BYTES
        for offsets, sizes in [
            ([-1], [8]),
            ([end - 7], [8]),
            ([2**63 - 1], [8]),
            ([0], [-8]),
            ([0, 0], [8]),
            ([0, 0], [2**62, 2**62]),
            ([0] * (most // end + 1), [end] * (most // end + 1)),
        ]:
            offsets, sizes = (np.array(x, "<i8").tobytes() for x in (offsets, sizes))
            request = ReadRequest(pool_id=POOL.id, offsets=offsets, sizes=sizes)
            with pytest.raises(rpc.CallError):
                next(transfer.memory.read(request.SerializeToString()))

    run(test)


def test_a_cache_computed_for_another_prompt_is_refused(run):
    async def test(transfer):
        other = Job(tokens=range(1, 10), prompt_length=9, max_tokens=4, logprobs=1)
        assert not await transfer.accepts(asked=PrefillRequest(job=other))

    run(test)
