"""What crosses between the host and a device, on torch's `meta` device, which has no data."""

import numpy as np
import pytest
from builders import model_and_collector
from dataless import Traffic

from distrl.algorithms.alphazero import replay
from distrl.connectors.inputs import InputBuilder
from distrl.core.interfaces import UPDATES, Hardware

SMALL = (
    *("algorithm=alphazero", "envs_per_actor=4", "network.hidden=[8]", "alphazero.simulations=4"),
    *("alphazero.batch_size=8", "alphazero.warmup_steps=0", "alphazero.updates_per_step=0.125"),
)
BOARD = "env=distrl/ConnectFour-v0", "network={encoder: board, blocks: 1, channels: 4}"
RANKED = "env=distrl/BinPacking-v0", "env_args={side: 5, items: 4}", "alphazero.ranked_rewards=true"


def second_fragment(*keys):
    """The traffic of one fragment's whole way, the fragment, and its metrics."""
    state, rollout = model_and_collector(*SMALL, *keys)
    parts, fragments = state.parts, [rollout.collect() for _ in range(2)]
    with Traffic() as traffic:
        builder = InputBuilder(parts.views, parts.connectors)
        learning = parts.algorithm.learning(0, builder, Hardware("meta", "auto"))
        for fragment in fragments:
            parts.connectors.learn(fragment)
            traffic.clear()
            metrics = learning.update(learning.prepare(fragment), 0.5)
            learning.weights()
    return traffic, fragment, metrics


@pytest.mark.parametrize("keys", [BOARD, RANKED])
def test_a_fragment_goes_up_once_and_nothing_comes_back(keys):
    traffic, fragment, metrics = second_fragment(*keys)
    assert metrics[UPDATES] == 4
    assert metrics["policy_loss"].is_meta
    assert not traffic.read_backs
    assert len(traffic.uploads) <= 5  # the fragment, its places, a draw, statistics, what steers the actors
    size = sum(array.nbytes for array in fragment.arrays.values())
    assert sum(traffic.uploads) <= size + 32 * fragment.steps + 32 * 4 * 8 + 20 * 256  # indices and padding


def test_a_replay_that_does_not_fit_sends_its_batches(monkeypatch):
    monkeypatch.setattr(replay, "fits_device", lambda *_: False)
    traffic, fragment, _ = second_fragment(*BOARD)
    assert not traffic.read_backs
    assert 4 * 8 * fragment["obs"][0, 0].nbytes in traffic.uploads


def test_on_a_device_a_search_evaluates_each_half_of_its_leaves_in_one_trip(monkeypatch):
    monkeypatch.setattr("distrl.compute.device.choose_device", lambda *_: "meta")
    keys = "actor_device=cuda", "envs_per_actor=128", "alphazero.rollout_length=1"
    _, rollout = model_and_collector(*SMALL, "env=distrl/ConnectFour-v0", *keys)
    with Traffic() as traffic:
        rollout.collect()
    assert traffic.uploads == [rows * 84 * 4 for rows in [128] + [64] * 2 * 4]
    assert traffic.read_backs == [rows * 8 * 4 for rows in [128] + [64] * 2 * 4]


def test_what_was_saved_stays_as_it_was():
    state, rollout = model_and_collector(*SMALL, *RANKED, mode="eager")
    state.update(rollout.collect())
    saved = state._learning.state(), state._learning.replay_store.block(0)
    copies = [{name: array.copy() for name, array in one.items()} for one in saved]
    state.update(rollout.collect())
    np.testing.assert_equal(list(saved), copies)
