"""Connectors that carry state through an episode."""

import numpy as np

from distrl.connectors import Connector


class Summed(Connector):
    def initial_carry(self):
        return {"sum": np.zeros(3)}

    def observation(self, obs, carry):
        carry["sum"] += obs["obs"]
        return {"obs": carry["sum"]}


class Smoothed(Connector):
    def initial_carry(self):
        return {"last": np.ones(1)}

    def action(self, actions, carry):
        carry["last"] = (carry["last"] + actions) / 2
        return carry["last"]
