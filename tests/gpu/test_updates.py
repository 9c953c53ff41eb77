"""Each algorithm's update on a GPU against the same on a CPU."""

import numpy as np
import pytest
import torch
from builders import model_and_collector, resolve
from every_algorithm import CASES

from distrl.algorithms.ppo import learning as ppo
from distrl.compute.device import shuffled
from distrl.core.interfaces import Hardware
from distrl.learner.state import TrainState

RECURRENT_ENCODER = [*CASES["ppo"], "network.encoder=toy_networks:Recurrent"]


@pytest.fixture
def same_shuffles(monkeypatch):
    """A GPU's generator gives another order for the same seed."""
    monkeypatch.setattr(ppo, "shuffled", lambda values, seed: shuffled(values.cpu(), seed).to(values.device))


def trained(keys, mode, device, batches=None):
    state, rollout = model_and_collector(*keys, mode=mode, device=device)
    batches = batches or [rollout.collect() for _ in range(3)]
    return state, batches, [state.update(batch) for batch in batches][-1]


def assert_moved_alike(state, reference, keys):
    """Adam turns rounding in a tiny gradient into a whole step, so single weights may differ."""
    start = model_and_collector(*keys)[0].parameters.weights.flat
    moved, expected = (one.parameters.weights.flat - start for one in (state, reference))
    assert np.linalg.norm(moved - expected) < 0.02 * np.linalg.norm(expected)


@pytest.mark.parametrize("case", CASES)
def test_a_graph_trains_as_eager_torch_on_a_cpu(case, gpu, same_shuffles):
    reference, batches, _ = trained(CASES[case], "eager", "cpu")
    state, _, figures = trained(CASES[case], "traced", gpu, batches)
    assert figures["native_step"] == (gpu != "cpu")
    assert_moved_alike(state, reference, CASES[case])


@pytest.mark.parametrize("case", ["ppo", "ddpg"])
def test_a_fused_graph_trains_as_eager_torch_on_a_cpu(case, gpu, same_shuffles, caplog):
    reference, batches, _ = trained(CASES[case], "eager", "cpu")
    state, _, figures = trained(CASES[case], "native", gpu, batches)
    assert figures["native_step"] == 1
    assert "unfused" not in caplog.text
    assert_moved_alike(state, reference, CASES[case])


def test_a_recurrent_encoder_of_the_users_trains_as_on_a_cpu(gpu, same_shuffles):
    reference, batches, _ = trained(RECURRENT_ENCODER, "eager", "cpu")
    assert_moved_alike(trained(RECURRENT_ENCODER, "auto", gpu, batches)[0], reference, RECURRENT_ENCODER)


@pytest.mark.parametrize("case", CASES)
def test_an_update_never_waits_for_the_gpu_and_keeps_no_memory(case, gpu):
    if gpu == "cpu":
        pytest.skip("needs a GPU")
    state, batches, _ = trained(CASES[case], "traced", gpu)
    torch.cuda.set_sync_debug_mode("error")
    try:
        allocated = []
        for batch in batches * 4:
            state._learning.update(batch, 0.0)
            allocated.append(torch.cuda.memory_allocated())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert allocated[-1] <= max(allocated[:6])


@pytest.mark.parametrize("case", CASES)
def test_a_checkpoint_moves_between_devices_unchanged(case, gpu):
    state, _, _ = trained(CASES[case], "traced", gpu)
    config, spaces = resolve("actors=1", *CASES[case])
    for device in ("cpu", gpu):
        stored, replay = state.snapshot(), state.replay_store
        blocks = [replay.block(number) for number in replay.numbers()] if replay else []
        state = TrainState(config, spaces, Hardware(device, "traced"), stored, lambda *_, b=blocks: b)
        np.testing.assert_equal(state.snapshot().learning, stored.learning)
        np.testing.assert_equal(
            [state.replay_store.block(n) for n in state.replay_store.numbers()] if replay else [], blocks
        )
