"""Damages the raw bytes of a hand-over. The reader must refuse it, or end with exactly the sender's
cache and token; either way it may write to no page but its own."""

import asyncio
import random

import pytest
import torch
from prometheus_client import Counter

from disagg.cache.parts import CacheLayout, CachePart
from disagg.cache.pools import CachePools
from disagg.transfer import manifest, receiver, sender
from disagg.transfer.copier import Copier
from disagg.transfer.errors import TransferError
from disagg.transfer.frames import encode_frame, first_token_checksum
from disagg.v1.inference_pb2 import TokenLogprobs
from disagg.v1.worker_pb2 import FirstToken, Frame, Job, PrefillEvent

CPU = torch.device("cpu")
# Rows of equal size in all three, so that a frame of one would fit another.
PARTS = [
    CachePart("keys", (1,), torch.float32, 1),
    CachePart("values", (1,), torch.float32, 1),
    CachePart("state", (8,), torch.float32, None),
]
LAYOUT = CacheLayout([(layer, part) for layer in (0, 1) for part in PARTS], page_size=4)
JOB = Job(tokens=range(9), prompt_length=9, max_tokens=4, logprobs=1)
TOKEN = FirstToken(id=77, logprobs=TokenLogprobs(logprob=-1, top_ids=[77], top_logprobs=[-1]))
TOKEN.checksum = first_token_checksum(TOKEN, JOB)
SOURCE, TARGET = ([0, 1, 2], 0), ([4, 1, 3], 1)  # pages and slot
EXTREMES = [0, 1, 2, 3, 127, 128, 2**31, 2**32 - 1]


class HandOver:
    def __init__(self):
        self._source, self._target, self._expected = (
            CachePools(LAYOUT, 6, 3, CPU) for _ in range(3)
        )
        self._copier, self._moved = Copier(CPU), Counter("moved", "", registry=None)
        self._own = []
        for part, source, expected in zip(
            PARTS, self._source.tensors, self._expected.tensors, strict=True
        ):
            theirs, ours = (end[0] if part.paged else [end[1]] for end in (SOURCE, TARGET))
            source.copy_(1 + torch.arange(source.numel()).view_as(source) + 1000 * len(self._own))
            expected.zero_()[:, ours] = source[:, theirs]
            self._own.append(expected != 0)

    async def record(self):
        messages = []

        async def write(message):
            messages.append(message)

        end = sender.Sender(self._copier, manifest.rows_of(self._source, *SOURCE), write)
        await end.send_manifest()
        await end.send_pages(2)
        await write(PrefillEvent(first_token=TOKEN).SerializeToString())
        await end.send_rest()
        return messages

    async def accepts(self, messages, job=JOB):
        tensors = [tensor.zero_() for tensor in self._target.tensors]
        rows = manifest.rows_of(self._target, *TARGET)
        end = receiver.Receiver(self._copier, rows, job, self._moved)
        try:
            for message in messages:
                if (token := await end.accept(message)) is not None:  # it goes out at once
                    assert (token.id, token.logprobs) == (TOKEN.id, TOKEN.logprobs)
            await end.finish()
        except TransferError as error:
            assert error.reason == "corrupt"
            return False
        finally:
            await end.close()
            assert not any(t[~own].any() for t, own in zip(tensors, self._own, strict=True))
        assert all(map(torch.equal, tensors, self._expected.tensors))
        return True


@pytest.fixture
def run(monkeypatch):
    for module in (manifest, sender, receiver):
        monkeypatch.setattr(module, "FRAME_BYTES", 32)

    async def recorded(test):
        hand_over = HandOver()
        messages = await hand_over.record()
        assert await hand_over.accepts(messages)
        await test(hand_over, messages)

    return lambda test: asyncio.run(recorded(test))


def mutated(rng, messages):
    messages, at = list(messages), rng.randrange(len(messages))
    message = bytearray(messages[at])
    place = rng.randrange(len(message) + 1)
    match rng.randrange(9):
        case 0:
            message[place : place + 1] = rng.randbytes(1)
        case 1:
            message[place:place] = rng.randbytes(rng.randint(1, 9))
        case 2:
            del message[place : place + rng.choice([1, 4, 999])]
        case 3:
            message[place:] = rng.choice(messages)[rng.choice([0, place]) :]
        case 4:
            message = rng.choice([b"", b"\x0a", b"\x12", b"\x1a"]) + rng.randbytes(rng.randrange(9))
        case 5:
            return messages[:at] + messages[at + rng.choice([1, 99]) :] or [b""]
        case 6:
            messages.insert(rng.randrange(len(messages)), messages.pop(at))
            return messages
        case 7:
            messages.insert(rng.randrange(len(messages)), messages[at])
            return messages
        case 8:  # a well-formed header that lies
            lie = Frame(part=rng.choice(EXTREMES), first_row=rng.choice([*EXTREMES, 2**64 - 1]))
            message += PrefillEvent(frame=lie).SerializeToString()
    messages[at] = bytes(message)
    return messages


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("rounds", [500, pytest.param(10_000, marks=pytest.mark.slow)])
def test_random_damage(run, seed, rounds):
    async def test(hand_over, messages):
        rng, accepted = random.Random(seed), 0
        for _ in range(rounds):
            damaged = messages
            for _ in range(rng.randint(1, 3)):
                damaged = mutated(rng, damaged)
            accepted += await hand_over.accepts(damaged)
        assert 0 < accepted < rounds / 2  # some changes are harmless, such as the order of parts

    run(test)


def test_every_single_bit_of_the_manifest_a_frame_and_the_first_token(run):
    async def test(hand_over, messages):
        token = next(n for n, m in enumerate(messages) if PrefillEvent.FromString(m).first_token.id)
        for at in (0, 1, token):
            for bit in range(8 * len(messages[at])):
                message = bytearray(messages[at])
                message[bit // 8] ^= 1 << bit % 8
                assert not await hand_over.accepts(
                    [*messages[:at], bytes(message), *messages[at + 1 :]]
                )

    run(test)


def test_frames_whose_checksums_are_right_and_whose_claims_are_not(run):
    async def test(hand_over, messages):
        for part, first_row, size in [(0, 0, 0), (0, 0, 17), (0, 0, 48), (0, 6, 16), (3, 0, 16)]:
            frame = encode_frame(part, first_row, memoryview(b"\x01" * size))
            assert not await hand_over.accepts([messages[0], frame, *messages[1:]])
        past_the_end = encode_frame(0, 6, memoryview(b"\x01" * 16))
        assert not await hand_over.accepts([*messages, past_the_end])

    run(test)


def test_a_cache_computed_for_another_prompt_is_refused(run):
    async def test(hand_over, messages):
        other = Job(tokens=range(1, 10), prompt_length=9, max_tokens=4, logprobs=1)
        assert not await hand_over.accepts(messages, other)

    run(test)
