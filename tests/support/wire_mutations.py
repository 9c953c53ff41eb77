"""Seeded damage to messages: to a header's parts, to arrays' values and forms, and to bytes and frames."""

import copy

import msgpack
import numpy as np

from distrl.transport.wire import Message, encode

_PLAIN_VALUES = [
    [None, True],
    [0, 1, -1, 2**31, 2**64 - 1],
    [0.5, 0.0, 5e-324, 1e308, np.nan, -np.inf],
    ["", "<f4", "|O", "\0\x1b[2J"],
    [b"", b"\xff"],
]
_KINDS = "hello welcome memory ready parameters credit evaluate episodes fragment evaluation failure refusal"


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def random_value(rng, depth=0):
    kind = rng.integers(7 if depth < 3 else 5)
    if kind == 5:
        return [random_value(rng, depth + 1) for _ in range(rng.integers(4))]
    if kind == 6:
        return {name: random_value(rng, depth + 1) for name in rng.permutation(["a", "env", ""])[:2].tolist()}
    return pick(rng, _PLAIN_VALUES[kind])


def mutated(rng, value):
    """With one part, at any depth, replaced or left out."""
    if type(value) in (int, float) and rng.random() < 0.5:  # one of its own type passes the first checks
        return pick(rng, _PLAIN_VALUES[1 if type(value) is int else 2])
    if not (isinstance(value, dict | list) and value) or rng.random() < 0.1:
        return random_value(rng)
    key = pick(rng, list(value if isinstance(value, dict) else range(len(value))))
    if rng.random() < 0.1:
        del value[key]
    else:
        value[key] = mutated(rng, value[key])
    return value


def mutated_bytes(rng, data):
    at, length = rng.integers(len(data) + 1), rng.integers(9)
    return data[:at] + rng.bytes(length) + data[at + rng.choice([0, length, len(data)], p=[0.2, 0.7, 0.1]) :]


def mutated_arrays(rng, arrays):
    """Floats stay moderate or are not finite: whether huge ones make training diverge is another matter."""
    arrays = copy.deepcopy(arrays)
    array = arrays[name := pick(rng, list(arrays))]
    choice = rng.integers(8)
    if choice == 0:
        del arrays[name]
    elif choice == 1:
        arrays[name] = pick(rng, [array[None], array.ravel()[1:], array.ravel()[:0], array.T, array.sum()])
    elif choice == 2:
        arrays[name] = array.astype(pick(rng, ["bool", "float64", "int32"]))
    elif array.size:
        values = {
            "b": [0, 1, 2, 255],
            "f": [0, -1, 9, np.nan, np.inf],
            "i": [0, -1, -9, 2, 2**62],
            "u": [255],
        }
        flat = (array.view(np.uint8) if array.dtype == bool else array).reshape(-1)
        flat[pick(rng, [rng.integers(flat.size), slice(None)])] = pick(rng, values[array.dtype.kind])
    return arrays


def mutated_frames(rng, message, codec=None, encoder=encode, spares_values=False):
    """With `spares_values`, no random bytes land in an array."""
    choice = rng.integers(9)
    if choice < 3 and message.arrays:
        return encoder(Message(message.kind, message.fields, mutated_arrays(rng, message.arrays)), codec)
    frames = list(map(bytes, encoder(message, codec)))
    header = msgpack.unpackb(frames[0])
    if choice < 5:
        header["fields"] = mutated(rng, header["fields"])
    elif choice == 5:
        header = mutated(rng, header) if rng.random() < 0.7 else header | {"kind": pick(rng, _KINDS.split())}
    elif choice == 6 and message.arrays:
        header["arrays"] = msgpack.packb(mutated(rng, msgpack.unpackb(header["arrays"])))
    frames[0], index = msgpack.packb(header), rng.integers(len(frames))
    if choice == 7:
        index = 0 if spares_values else index
        frames[index] = mutated_bytes(rng, frames[index])
    elif choice == 8:
        frames[index : index + 1] = pick(rng, [[b""], [frames[index]] * 2, [frames[index][:-1]]])
    return frames
