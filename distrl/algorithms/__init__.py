"""The algorithms, by the name that a config gives them."""

from distrl.algorithms.alphazero import AlphaZero
from distrl.algorithms.ddpg import DDPG, SAC, TD3
from distrl.algorithms.ppo import PPO
from distrl.core.imports import require_module
from distrl.core.interfaces import AlgorithmProtocol


class _Algorithms(dict[str, type[AlgorithmProtocol]]):
    """Lists the built-in ones, and also finds a user's own by `module:Class`."""

    def __missing__(self, name: str) -> type[AlgorithmProtocol]:
        require_module(name, "algorithm")  # first, so that a wrong name does not wait for torch
        from distrl.algorithms.plugin.loading import load_algorithm

        return load_algorithm(name)


ALGORITHMS = _Algorithms(ppo=PPO, ddpg=DDPG, td3=TD3, sac=SAC, alphazero=AlphaZero)
