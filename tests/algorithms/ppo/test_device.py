"""PPO's update on a device without data, where a read-back or a stray host tensor shows."""

import math

import pytest
import torch
from builders import model_and_collector
from dataless import Traffic

from distrl.connectors.inputs import InputBuilder
from distrl.core.interfaces import Hardware

SMALL = (
    "envs_per_actor=2",
    "ppo.rollout_length=16",
    "ppo.batch_size=32",
    "ppo.minibatch_size=16",
    "ppo.epochs=2",
)
CASES = {
    "normalised": ("env=Pendulum-v1", "env_args.max_episode_steps=5"),
    "memory": ("env=CartPole-v1", "network.memory=8", "ppo.sequence_length=4"),
    "masks and signals": ("env=random_envs:Crowd", "rewards.bonus=1", "views.reward=-2:-1"),
    "stacked frames": ("ppo-atari",),
}


def second_update(*keys):
    """The batch, and what crossed to and from the device for it."""
    state, rollout = model_and_collector(*keys, *SMALL, mode="eager")
    first, batch = rollout.collect(), rollout.collect()
    builder = InputBuilder(state.parts.views, state.parts.connectors)
    with Traffic() as traffic:
        learning = state.parts.algorithm.learning(0, builder, Hardware("meta", "eager"))
        learning.update(first, 0.0)
        traffic.clear()
        batch = learning.prepare(batch)
        learning.update(batch.with_rewards(state.parts.connectors.rewards(batch)), 0.5)
        learning.weights()
    return batch, traffic


@pytest.mark.parametrize("case", CASES)
def test_an_update_takes_two_uploads_and_reads_nothing_back(case):
    _, traffic = second_update(*CASES[case])
    assert len(traffic.uploads) == 2
    assert traffic.read_backs == []


def test_a_frame_goes_up_once_as_bytes_and_is_stacked_on_the_device():
    batch, traffic = second_update("ppo-atari")
    frames = sum(batch[name].nbytes for name in ("obs", "past/obs", "final_obs"))
    ahead, at_the_update = traffic.uploads
    assert frames < ahead < 1.05 * frames
    assert at_the_update < 1024
    copied = sum(math.prod(shape) for _, shape, dtype in traffic.written if dtype == torch.uint8)
    bootstraps = 32 * 4 * 84 * 84  # padded to one size
    # Into one table, twice for each of four places in a stack, and with its stack once in each epoch.
    assert frames < copied - bootstraps <= (1 + 2 * 4 + 2 * 4) * frames


def test_the_device_notices_a_read_back_and_a_host_tensor():
    _, traffic = second_update("env=CartPole-v1", "ppo.target_kl=0.01")
    assert len(traffic.read_backs) == 1  # the stand-in answers that the limit is passed
    with Traffic(), pytest.raises(AssertionError, match="mixes"):
        torch.zeros(3, device="meta")[torch.tensor([0])]
