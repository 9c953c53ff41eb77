import contextlib
import tracemalloc

import msgpack
import numpy as np
import pytest
from builders import random_fragment, resolve
from wire_mutations import mutated

from distrl.agent.spec import AgentSpec
from distrl.core.errors import ProtocolError
from distrl.transport.compression import find_codec
from distrl.transport.messages import Delivery
from distrl.transport.wire import PROTOCOL_VERSION, Message, VersionError, decode, encode


def random_message(rng):
    arrays = {}
    for index in range(rng.integers(4)):
        values = rng.integers(0, 100, rng.choice([0, 1, 2, 3, 33, 40], rng.integers(4)))
        array = np.asarray(values).astype(rng.choice(["bool", "uint8", "int64", "float32", "float64"]))
        arrays[f"array{index}"] = array.T if rng.random() < 0.5 else array
    return Message("test", {"n": int(rng.integers(2**60)), "text": "é"}, arrays)


def header(arrays=(), **changes):
    parts = {"protocol": PROTOCOL_VERSION, "kind": "test", "fields": {}, "arrays": msgpack.packb(arrays)}
    return msgpack.packb(parts | changes)


@pytest.mark.parametrize("seed", range(30))
def test_a_message_survives_the_wire(seed):
    sent = random_message(np.random.default_rng(seed))
    received = decode([bytes(frame) for frame in encode(sent)])
    assert (received.kind, received.fields, list(received.arrays)) == (
        sent.kind,
        sent.fields,
        list(sent.arrays),
    )
    for name, array in sent.arrays.items():
        np.testing.assert_array_equal(received.arrays[name], array, strict=True)
        assert received.arrays[name].flags.aligned


def test_large_arrays_are_not_copied_and_small_ones_share_a_padded_frame():
    large = np.ones((4, 256), np.float32)
    arrays = {"flags": np.array([True, False, True]), "large": large, "count": np.array([258], "<i2")}
    frames = encode(Message("test", {}, arrays))
    assert list(map(bytes, frames[1:])) == [large.tobytes(), b"\1\0\1\0\0\0\0\0\2\1\0\0\0\0\0\0"]
    assert np.shares_memory(decode(frames).arrays["large"], large)


@pytest.mark.parametrize(
    ("frames", "reason"),
    [
        ([], "missing"),
        ([b"\xc1"], "not msgpack"),
        ([msgpack.packb([1, 2])], "not one of distrl's"),
        ([header(), b"undeclared"], "declares 1 frames and has 2"),
        ([header(arrays={})], "not a list"),
        ([header(arrays=[["a", "|u1", []]] * 1025), bytes(8200)], "not a list of up to 1,024"),
        ([header(arrays=[["a", "<f4", [10**6, 10**6]]]), b"1234"], "not valid"),
        ([header(arrays=[["a", "<f4", [0, 2**63]]]), b""], "not valid"),
        ([header(arrays=[["a", "<f4", [-1]]]), b"1234"], "not valid"),
        ([header(arrays=[["a", "|O", [1]]]), b"12345678"], "not valid"),
        ([header(arrays=[["a", "<f4", [2]]]), b"1234"], "small arrays do not have their declared size"),
        ([header(arrays=[["a", "<f4", [2000]]]), b"1234"], "but has 4 bytes"),
    ],
)
def test_a_malformed_message_is_refused(frames, reason):
    with pytest.raises(ProtocolError, match=reason):
        decode(frames)


def test_another_protocol_version_is_named():
    with pytest.raises(VersionError, match=f"protocol 99 and this side {PROTOCOL_VERSION}"):
        decode([header(protocol=99)])


def test_a_damaged_header_raises_nothing_but_protocol_errors():
    rng, accepted = np.random.default_rng(0), 0
    for _ in range(3000):
        first, *rest = encode(random_message(rng))
        damaged = bytearray(first)
        damaged[rng.integers(len(damaged))] = rng.integers(256)
        with contextlib.suppress(ProtocolError):
            decode([bytes(damaged), *rest])
            accepted += 1
    assert 0 < accepted < 1500


@pytest.mark.parametrize("compression", ["none", "lz4", "zstd"])
def test_a_fuzzed_delivery_is_refused_or_fit_to_train_on(compression):
    config, spaces = resolve("env=CartPole-v1", "envs_per_actor=2", "ppo.rollout_length=200")
    spec, codec, rng = (
        AgentSpec(config, spaces).fragment_spec,
        find_codec(compression),
        np.random.default_rng(0),
    )
    fragment = random_fragment(rng, 200, 2, 0)
    fragment["obs"][50:] = 0
    sent = encode(Delivery(1, fragment, {"env": 0.1}, {"x": (1.0, 2.0)}, False).to_message(), codec)
    accepted = 0
    for _ in range(2000):
        frames = list(map(bytes, sent))
        parts, choice = msgpack.unpackb(frames[0]), rng.random()
        if choice < 0.4:
            frames[0] = msgpack.packb(mutated(rng, parts))
        elif choice < 0.7:
            arrays = msgpack.packb(mutated(rng, msgpack.unpackb(parts["arrays"])))
            frames[0] = msgpack.packb(parts | {"arrays": arrays})
        else:
            index = rng.integers(len(frames))
            at, length = rng.integers(len(frames[index])), rng.integers(9)
            frames[index] = (
                frames[index][:at] + rng.bytes(length) + frames[index][at + rng.choice([0, length]) :]
            )
        with contextlib.suppress(ProtocolError):
            received = Delivery.from_message(decode(frames, codec, 1 << 20)).fragment
            spec.check(received)
            assert received["obs"].shape == (201, 2, 4)
            assert all(np.isfinite(array).all() for array in received.arrays.values())
            accepted += 1
    assert 0 < accepted < 1000


@pytest.mark.parametrize("compression", ["lz4", "zstd"])
@pytest.mark.parametrize("seed", range(5))
def test_compression_loses_nothing_shrinks_flat_images_and_never_grows_a_frame(compression, seed):
    rng, codec = np.random.default_rng(seed), find_codec(compression)
    noise = rng.integers(0, 256, (rng.integers(1, 60), 84, 84), np.uint8)
    arrays = {
        "flat": noise[:, :2, :2].repeat(42, 1).repeat(42, 2),
        "noise": noise,
        **random_message(rng).arrays,
    }
    frames = encode(Message("test", {}, arrays), codec)
    assert len(frames[1]) < noise.size / 10 and len(frames[2]) == noise.size
    for name, array in decode(list(map(bytes, frames)), codec).arrays.items():
        np.testing.assert_array_equal(array, arrays[name], strict=True)


@pytest.mark.parametrize("compression", ["lz4", "zstd"])
def test_a_compressed_bomb_is_not_expanded(compression):
    codec = find_codec(compression)
    frames = encode(Message("test", {}, {"a": np.zeros(32 << 20, np.uint8)}), codec)
    tracemalloc.start()
    try:
        with pytest.raises(ProtocolError, match="declares 33,554,432 bytes; the limit is 1,000"):
            decode(frames, codec, 1000)
        with pytest.raises(ProtocolError, match="does not expand to its declared size"):
            decode([header(arrays=[["a", "|u1", [1 << 20]]]), frames[1]], codec)
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()
