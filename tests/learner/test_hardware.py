import pytest
import torch
from builders import resolve

from distrl.compute import device
from distrl.learner.hardware import default_threads, is_gpu_faster

GRID = "env=minatar.gym:BaseEnv env_args.game=breakout"


@pytest.mark.parametrize(
    ("keys", "is_faster"),
    [
        (["ppo-cartpole"], False),
        (["env=CartPole-v1", "ppo.minibatch_size=2048"], False),
        (["env=CartPole-v1", "ppo.minibatch_size=2048", "network.hidden=[256, 256]"], True),
        (["env=Pendulum-v1", "algorithm=sac", "network.hidden=[256, 256]", "ddpg.batch_size=256"], True),
        (["env=Pendulum-v1", "algorithm=sac", "network.hidden=[64, 64]"], False),
        (["ppo-atari"], True),
    ],
)
def test_auto_leaves_small_steps_on_the_cpu(keys, is_faster):
    assert is_gpu_faster(resolve(*keys)[0]) == is_faster


@pytest.mark.skipif(torch.backends.cuda.is_built(), reason="needs a torch without CUDA")
def test_auto_says_why_it_passes_over_a_card(monkeypatch, caplog):
    monkeypatch.setattr(device, "has_nvidia_card", lambda: True)
    assert device.choose_device("auto", "some_device") == "cpu"
    (message,) = caplog.messages
    assert "some_device=auto passes over GPU 0" in message
    assert "built without CUDA" in message


@pytest.mark.parametrize(
    ("keys", "device", "threads"),
    [
        ("env=CartPole-v1", "cpu", 1),
        ("env=CartPole-v1 algorithm=dqn", "cpu", 2),
        ("env=CartPole-v1 algorithm=dqn", "cuda:0", 1),
        (GRID, "cpu", 2),
        (f"{GRID} algorithm=dqn", "cpu", 1),
    ],
)
def test_a_learner_takes_an_actors_core_only_for_large_or_many_steps(keys, device, threads):
    if GRID in keys:
        pytest.importorskip("minatar")
    assert default_threads(resolve(*keys.split())[0], device, cores=2, local_actors=1) == threads
