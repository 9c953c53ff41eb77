"""This learner's rank among several, read from the variables that torchrun sets."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

from distrl.core.errors import InputError

MAX_RANKS = 256


@dataclass(frozen=True)
class RankInfo:
    rank: int = 0
    size: int = 1
    local_rank: int = 0  # among the `local_size` ranks of this host
    local_size: int = 1

    @staticmethod
    def from_environment(variables: Mapping[str, str] = os.environ) -> "RankInfo":
        def number(name: str, default: str, allowed: range) -> int:
            text = variables.get(name, default)
            if not (text.isdecimal() and len(text) < 9 and int(text) in allowed):
                raise InputError(
                    f"The variable {name} is {repr(text) if name in variables else 'not set'}, but should be "
                    f"from {allowed[0]} to {allowed[-1]}. Start learner ranks with torchrun, or for one "
                    "learner unset WORLD_SIZE."
                )
            return int(text)

        if (
            not variables.get("WORLD_SIZE")
            or (size := number("WORLD_SIZE", "", range(1, MAX_RANKS + 1))) == 1
        ):
            return SINGLE_RANK
        rank, local_rank = number("RANK", "", range(size)), number("LOCAL_RANK", "0", range(size))
        local_size = number("LOCAL_WORLD_SIZE", str(local_rank + 1), range(local_rank + 1, size + 1))
        number("MASTER_PORT", "", range(1, 65536))
        if not variables.get("MASTER_ADDR"):
            raise InputError("The variable MASTER_ADDR should name rank 0's host. torchrun sets it.")
        return RankInfo(rank, size, local_rank, local_size)

    def port(self, first: int, key: str, stride: int = 1) -> int:
        """The ranks of a host count up from the port that `key` sets. 0 still takes any that is free."""
        if (port := first and first + self.local_rank * stride) > 65535:
            raise InputError(f"{key} leaves no port below 65536 for local rank {self.local_rank}. Lower it.")
        return port

    def share(self, actors: int) -> int:
        """How many of a run's actors are this rank's."""
        return len(range(self.rank, actors, self.size))


SINGLE_RANK = RankInfo()
