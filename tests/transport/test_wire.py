import contextlib

import msgpack
import numpy as np
import pytest

from distrl.core.errors import ProtocolError
from distrl.transport.wire import PROTOCOL_VERSION, Message, VersionError, decode, encode


def random_message(rng):
    arrays = {}
    for index in range(rng.integers(4)):
        values = rng.integers(0, 100, rng.integers(0, 4, rng.integers(4)))
        array = np.asarray(values).astype(rng.choice(["bool", "uint8", "int64", "float32", "float64"]))
        arrays[f"array{index}"] = array.T if rng.random() < 0.5 else array
    return Message("test", {"n": int(rng.integers(2**60)), "text": "é"}, arrays)


def header(**changes):
    return msgpack.packb(
        {"protocol": PROTOCOL_VERSION, "kind": "test", "fields": {}, "arrays": [], **changes}
    )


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


def test_arrays_are_not_copied():
    array = np.ones((4, 5), np.float32)
    assert np.shares_memory(decode(encode(Message("test", {}, {"a": array}))).arrays["a"], array)


@pytest.mark.parametrize(
    "frames",
    [
        [],
        [b"\xc1"],
        [msgpack.packb([1, 2])],
        [header(), b"undeclared"],
        [header(arrays=[["a", "<f4", [10**6, 10**6]]]), b"1234"],
        [header(arrays=[["a", "<f4", [0, 2**63]]]), b""],
        [header(arrays=[["a", "<f4", [-1]]]), b"1234"],
        [header(arrays=[["a", "<f4", [2]]]), b"1234"],
        [header(arrays=[["a", "|O", [1]]]), b"12345678"],
    ],
)
def test_a_malformed_message_is_refused(frames):
    with pytest.raises(ProtocolError):
        decode(frames)


def test_another_protocol_version_is_named():
    with pytest.raises(VersionError, match="protocol 9 and this side 6"):
        decode([header(protocol=9)])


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
