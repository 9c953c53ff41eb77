"""Seeds the random number generators that an environment's `reset(seed=...)` does not reach."""

import contextlib
import functools
import importlib.machinery
import os
import random
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np

_streams: list[random.Random] = []  # one for each open `seeded` block


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Within the block, the global generators of Python, NumPy and torch follow from `seed`.

    So does each generator that is made without a seed: `default_rng()`, `random.Random()`, or that of a
    space. One that is made with a seed keeps it. All is restored afterwards.
    """
    with generators_restored(), contextlib.ExitStack() as restore:
        _streams.append(stream := random.Random(f"generators {seed}"))
        restore.callback(_streams.pop)
        random.seed(seed)
        np.random.seed(seed % 2**32)
        if torch := sys.modules.get("torch"):
            torch.manual_seed(seed)
        else:
            sys.meta_path.insert(0, finder := _TorchImportSeeder(seed))
            restore.callback(sys.meta_path.remove, finder)
        for owner, name, replacement in _entropy_from(stream):
            restore.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, replacement)
        yield


@contextlib.contextmanager
def generators_restored(env: Any = None) -> Iterator[None]:
    """Restores the global generators, and the `np_random` of `env`, at the end of the block."""
    own = getattr(getattr(getattr(env, "unwrapped", None), "_np_random", None), "bit_generator", None)
    with contextlib.ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        if _streams:
            restore.callback(_streams[-1].setstate, _streams[-1].getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        if own:
            restore.callback(setattr, own, "state", own.state)
        if torch := sys.modules.get("torch"):
            restore.callback(torch.set_rng_state, torch.get_rng_state())
            if torch.cuda.is_initialized():
                restore.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        yield


def _entropy_from(stream: random.Random) -> list[tuple[Any, str, Any]]:
    """Returns replacements for the functions by which Python and NumPy ask the system for a seed."""
    process, system_bits = os.getpid(), random.SystemRandom().getrandbits
    seed_generator, global_generator = random.Random.seed, random.random.__self__  # type: ignore[attr-defined]

    def bits(count: int) -> int:
        # Forked processes would all get the same numbers.
        return stream.getrandbits(count) if os.getpid() == process else system_bits(count)

    def seed(self: random.Random, a: Any = None, version: int = 2) -> None:
        seed_generator(self, bits(128) if a is None else a, version)

    return [
        (np.random.bit_generator, "randbits", bits),
        (random.Random, "seed", seed),
        (random, "seed", functools.partial(seed, global_generator)),
    ]


class _TorchImportSeeder:
    """Seeds torch when an environment imports it. Importing it up front would cost seconds."""

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name) if name == "torch" else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_seed(torch: ModuleType) -> None:
                execute(torch)
                torch.manual_seed(self._seed)

            spec.loader.exec_module = execute_and_seed
        return spec
