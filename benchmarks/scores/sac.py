"""SAC's preset, whose settings other seeds chose, and the runs that compare algorithms."""

from benchmarks.scores.studies import Case

_ONE_CORE = "actors=1 learner_threads=1 compile=native"


def _sac(env: str, published: str, seeds: int = 3) -> Case:
    return Case(env, f"sac-mujoco env={env}-v5 {_ONE_CORE}", seeds, published=published, first_seed=20)


_WALKER = _sac("Walker2d", "Plain SAC 690; FlashSAC 3299")
_LANDER = "env=LunarLander-v3"

STUDIES = {
    "sac": [
        _sac("HalfCheetah", "Plain SAC 6156; FlashSAC 9815")._replace(first_seed=40),
        _sac("Hopper", "Plain SAC 1103; FlashSAC 2121"),
        _WALKER,
        _sac("Humanoid", "Plain SAC 632; FlashSAC 6138", seeds=1),
    ],
    # A label is the task and the algorithm, which the plot takes apart.
    "choosing": [
        _WALKER._replace(label="Walker2d, SAC"),
        Case("Walker2d, PPO", f"ppo-mujoco env=Walker2d-v5 {_ONE_CORE}", seeds=1),
        Case(
            "LunarLander, DQN", f"dqn-classic {_LANDER} steps=100000 {_ONE_CORE}", episodes=100, first_seed=20
        ),
        Case("LunarLander, PPO", f"{_LANDER} steps=500000 {_ONE_CORE}", seeds=1, episodes=100),
    ],
}
