"""`python -m benchmarks.capacity [NAME ...] [key=value ...]`: `distrl capacity` beside known capacities."""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.process import DISTRL, run

_P = np.linspace(0, 1, 1_000_001)[1:-1]


def _entropy(p: Any) -> Any:
    return -p * np.log2(p) - (1 - p) * np.log2(1 - p)


def _ising(letters: int) -> float:
    return (2 * (_entropy(_P) + (1 - _P) * np.log2(letters - 1)) / (_P + 3)).max()


def _remembering_the_input(law: list[Any], **more: Any) -> dict[str, Any]:
    return {"law": law, "next_state": np.indices(np.shape(law))[1].tolist(), **more}


def _without_two_ones(law: list[Any]) -> dict[str, Any]:
    return _remembering_the_input([law, law], allowed=[[True, True], [True, False]])


def _flips_without_two_ones(flip: float) -> float:
    z = _P[flip * (1 - flip) < _P]
    return ((_entropy(z) + z * _entropy(flip * (1 - flip) / z)) / (1 + z)).max() - _entropy(flip)


_ERASES = [[0.5, 0, 0.5], [0, 0.5, 0.5]]
_SAME = [0, 0.7, 0, 0.3]
# Name: the command's arguments or a file's tables, and the capacity in bits.
CHANNELS: dict[str, tuple[list[str] | dict[str, Any], float]] = {
    "trapdoor": (["trapdoor"], np.log2((1 + 5**0.5) / 2)),
    **{f"ising-{letters}": (["ising", f"alphabet={letters}"], _ising(letters)) for letters in (2, 3, 4)},
    "z": ({"law": [[[1, 0], [0.5, 0.5]]], "next_state": [[[0, 0], [0, 0]]]}, np.log2(1.25)),
    "post": (
        {"law": [[[1, 0], [0.5, 0.5]], [[0.5, 0.5], [0, 1]]], "next_state": [[[0, 1]] * 2] * 2},
        np.log2(1.25),
    ),
    "erasure-rll": (_without_two_ones(_ERASES), (_entropy(_P) / (_P + 2)).max()),
    "symmetric-rll": (_without_two_ones([[0.9, 0.1], [0.1, 0.9]]), _flips_without_two_ones(0.1)),
    "erasure-rll-2": (
        {
            "law": [[[0.9, 0, 0.1], [0, 0.9, 0.1]]] * 3,
            "next_state": [[[0] * 3, [2] * 3], [[0] * 3] * 2, [[1] * 3] * 2],
            "allowed": [[True, True], [True, False], [True, False]],
        },
        (_entropy(_P) / (2 * _P + 1 / 0.9)).max(),  # proved for erasure rates up to 0.145
    ),
    "dicode-erasure": (
        _remembering_the_input([[_SAME, [0, 0, 0.7, 0.3]], [[0.7, 0, 0, 0.3], _SAME]]),
        (0.7 * (_P + 0.3 * _entropy(_P)) / (0.3 + 0.7 * _P)).max(),
    ),
}


def measure(name: str, overrides: list[str]) -> None:
    channel, capacity = CHANNELS[name]
    with tempfile.TemporaryDirectory() as directory:
        if isinstance(channel, dict):
            Path(directory, "channel.yaml").write_text(json.dumps(channel))
            channel = [f"{directory}/channel.yaml"]
        outcome = run([*DISTRL, "capacity", *channel, *overrides, f"run_dir={directory}/run", "--json"])
    result = json.loads(outcome.stdout)
    print(
        f"| {name} | {capacity:.6f} | {result['rate_bits']:.6f} | {result['std_error']:.6f} "
        f"| {result['rate_bits'] / capacity - 1:+.3%} | {outcome.seconds:.0f} |",
        flush=True,
    )


def main(arguments: list[str]) -> None:
    names = [argument for argument in arguments if "=" not in argument]
    if unknown := set(names) - set(CHANNELS):
        sys.exit(f"Unknown channels {sorted(unknown)}; choose from {list(CHANNELS)}.")
    print("| Channel | Capacity | Rate | Standard error | Difference | Seconds |\n" + "|---" * 6 + "|")
    for name in names or CHANNELS:
        measure(name, [argument for argument in arguments if "=" in argument])


if __name__ == "__main__":
    main(sys.argv[1:])
