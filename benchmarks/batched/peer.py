"""`python -m benchmarks.batched.peer`, in the peers' environment: trains with rsl_rl, and prints JSON."""

import argparse
import json
import time
from dataclasses import replace
from typing import Any

import torch
from rsl_rl.env import VecEnv
from rsl_rl.runners import OnPolicyRunner
from tensordict import TensorDict

from benchmarks.works import BatchedWork
from examples.tensor_cartpole import SECONDS, TensorCartPole


class RslRlCartPole(VecEnv):
    def __init__(self, envs: int, device: str, seed: int) -> None:
        self._simulator = TensorCartPole(envs, device)
        self.num_envs, self.num_actions, self.device, self.cfg = envs, 1, device, {}
        self.max_episode_length = self._simulator.max_episode_length
        self._simulator.reset(seed=seed)
        self._simulator.episode_length_buf.random_(self.max_episode_length)

    def get_observations(self) -> TensorDict:
        return TensorDict({"policy": self._simulator.state.clone()}, [self.num_envs])

    def step(self, actions: torch.Tensor) -> tuple[Any, ...]:
        _, reward, terminated, truncated, _ = self._simulator.step(actions)
        # Isaac Lab scales rewards by the step's length. Without that, rsl_rl's clipped critic hardly learns.
        return (
            self.get_observations(),
            SECONDS * reward,
            terminated | truncated,
            {"time_outs": truncated & ~terminated},
        )


def runner_config(work: BatchedWork, is_compiled: bool) -> dict[str, Any]:
    model = {
        "class_name": "MLPModel",
        "hidden_dims": work.hidden,
        "activation": "elu",
        "obs_normalization": True,
    }
    return {
        "num_steps_per_env": work.rollout_length,
        "save_interval": 10**9,
        "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
        "torch_compile_mode": "default" if is_compiled else None,
        "actor": model | {"distribution_cfg": {"class_name": "GaussianDistribution", "init_std": 1.0}},
        "critic": model,
        "algorithm": {
            "class_name": "PPO",
            "num_learning_epochs": work.epochs,
            "num_mini_batches": work.minibatches,
            "desired_kl": work.desired_kl,
            "entropy_coef": work.entropy_weight,
        },
    }


@torch.no_grad()
def score(runner: OnPolicyRunner, work: BatchedWork, device: str) -> float:
    """The noise-free policy's mean return over each environment's first episode, as `distrl eval` has it."""
    simulator, policy = TensorCartPole(work.envs, device), runner.get_inference_policy(device)
    observation, running = simulator.reset(seed=0)[0], torch.ones(work.envs, dtype=torch.bool, device=device)
    returns = torch.zeros(work.envs, device=device)
    while running.any():
        action = policy(TensorDict({"policy": observation}, [work.envs]))
        observation, reward, terminated, truncated, _ = simulator.step(action)
        returns += reward * running
        running &= ~(terminated | truncated)
    return returns.mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("seed", "threads", "warm_up_updates", "updates"):
        parser.add_argument(name, type=int)
    parser.add_argument("device")
    parser.add_argument("hidden", type=json.loads)
    parser.add_argument("--compiled", action="store_true")
    options = parser.parse_args()
    sizes = {name: getattr(options, name) for name in ("hidden", "warm_up_updates", "updates")}
    work, device = replace(BatchedWork(), **sizes), options.device
    torch.set_num_threads(options.threads)
    torch.manual_seed(options.seed)
    env = RslRlCartPole(work.envs, device, options.seed)
    runner = OnPolicyRunner(env, runner_config(work, options.compiled), None, device)
    runner.learn(work.warm_up_updates)
    with torch.random.fork_rng():
        early = score(runner, work, device)
    started = time.perf_counter()
    runner.learn(measured := work.updates - work.warm_up_updates)  # each update ends by reading its losses
    rate = measured * work.batch_size / (time.perf_counter() - started)
    print(json.dumps([rate, early, score(runner, work, device)]))


if __name__ == "__main__":
    main()
