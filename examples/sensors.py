"""Two connectors: one takes readings away, and one remembers. See sensors.yaml."""

import numpy as np

from distrl.connectors import Column, Connector

Batch = dict[str, np.ndarray]  # each array has a row for each environment


class Keep(Connector):
    """Only the values at `places` of a vector."""

    def __init__(self, places: list[int]) -> None:
        self.places = places

    def setup(self, columns: dict[str, Column]) -> dict[str, Column]:
        return {"obs": Column((len(self.places),))}

    def observation(self, obs: Batch, carry: Batch) -> Batch:
        return {"obs": obs["obs"][:, self.places]}

    export_observation = observation  # for `distrl export`, which passes torch tensors


class Change(Connector):
    """Adds how far each value has moved since the last step; zero at an episode's first."""

    def setup(self, columns: dict[str, Column]) -> dict[str, Column]:
        self.shape = columns["obs"].shape
        return columns | {"obs/change": Column(self.shape)}

    def initial_carry(self) -> Batch:
        return {"last": np.full(self.shape, np.nan)}

    def observation(self, obs: Batch, carry: Batch) -> Batch:
        change = np.nan_to_num(obs["obs"] - carry["last"])
        carry["last"] = obs["obs"]
        return obs | {"obs/change": change}

    def export_observation(self, obs: dict, carry: dict) -> dict:
        change = (obs["obs"] - carry["last"]).nan_to_num()
        carry["last"] = obs["obs"]
        return obs | {"obs/change": change}
