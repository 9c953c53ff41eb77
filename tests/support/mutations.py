"""Seeded ways to spoil a file, and what a reader may make of it."""

import copy
import json
import os
import struct

import numpy as np

from distrl import InputError

ROUNDS = int(os.environ.get("DISTRL_FUZZ_ROUNDS", 60))
ODD_VALUES = [
    *(None, True, 0, 1, -1, 3, 4096, 16384, 10**6, 2**31, 2**63, 10**30, 10**400),
    *(0.5, 1e308, float("nan"), float("inf")),
    *("", "0", "F64", "BF16", "F8_E4M3", "C64", "object", "float64", "\x1b[2J\n" * 500, "\ud800"),
    *([], [[]], [0], [-1], [2**28], [2**20, 2**20], [16384] * 32, [1] * 100, {}, {"": {}}),
    json.loads("[" * 150 + "]" * 150),
]
ODD_ARRAYS = [
    lambda array: array.ravel()[:-1],
    lambda array: array.ravel()[:1],
    lambda array: array[None],
    lambda array: array.T,
    lambda array: np.flip(array),
    lambda array: np.zeros(()),
    lambda array: np.zeros((0, 2**40)),
    lambda array: np.full(array.shape, np.nan),
    lambda array: np.full(array.shape, -(2**62)),
    *(lambda array, one=one: np.full(array.shape, one).astype(array.dtype) for one in (0, -1, 2**31, 2**62)),
    *(lambda array, dtype=dtype: np.ones(array.shape, dtype) for dtype in "?BHefd"),
]


def with_odd_value(rng, tree, values=ODD_VALUES):
    """One entry at any depth is replaced or removed."""
    tree = node = copy.deepcopy(tree)
    while True:
        key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if not (isinstance(node[key], dict | list) and node[key] and rng.random() < 0.85):
            break
        node = node[key]
    if rng.random() < 0.15:
        del node[key]
    else:
        node[key] = rng.choice(values)
    return tree


def with_odd_array(rng, arrays):
    name, rest = rng.choice(sorted(arrays)), dict(arrays)
    array = rest.pop(name)
    return rest if rng.random() < 0.2 else rest | {name: np.array(rng.choice(ODD_ARRAYS)(array), order="C")}


def with_odd_bytes(rng, whole, end=None):
    """Cut short, with a bit flipped, or with some bytes replaced, somewhere before `end`."""
    place, way = rng.randrange(end or len(whole)), rng.randrange(4)
    if way == 0:
        return whole[:place]
    if way == 1:
        return whole[:place] + bytes([whole[place] ^ 1 << rng.randrange(8)]) + whole[place + 1 :]
    if way == 2:
        return whole[:place] + rng.randbytes(rng.randrange(16)) + whole[place + rng.randrange(16) :]
    return (
        whole[:place]
        + rng.choice([b"\0\0\0\0", b"\xff\xff\xff\xff", b"\xff\xff\xff\x7f"])
        + whole[place + 4 :]
    )


def safetensors_of(header, data=b""):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def mangled_safetensors(rng, whole):
    """With no care for a checksum."""
    end = 8 + struct.unpack("<Q", whole[:8])[0]
    if rng.random() < 0.25:
        return safetensors_of(with_odd_value(rng, json.loads(whole[8:end])), whole[end:])
    return with_odd_bytes(rng, whole, rng.choice([8, end, len(whole)]))


def outcome(read, path):
    """What `read(path)` returns, or None for a refusal that names the path, and not for want of memory."""
    try:
        return read(path)
    except InputError as error:
        text, cause = str(error), error
        assert str(path) in text and len(text) < 3000 and "\x1b" not in text, text[:3000]
        while cause := cause.__context__:
            assert not isinstance(cause, MemoryError) and "allocate memory" not in str(cause), text
        return None
