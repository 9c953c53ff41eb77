"""What PPO reaches with its defaults alone."""

from benchmarks.scores.studies import Case

_FIRST_SEED = 100  # the defaults were chosen on seeds below 10
_PLAIN = (
    "gamma=0.99 ppo.gae_lambda=0.95 ppo.entropy_weight=0 ppo.advantage_floor=0 ppo.max_kl=null "
    "ppo.clip_critic_apart=false ppo.correlation_time=0"
)
_PLAIN_FOR_JOINTS = (
    f"{_PLAIN} ppo.initial_std=0.5 ppo.epochs=10 ppo.bounds_weight=0 network.hidden=[64,64] "
    "ppo.learning_rate.start=1e-3 ppo.learning_rate.end=1e-4"
)


def _until_solved(env: str, solved: float, more: str = "", episodes: int = 100) -> Case:
    arguments, label = f"env={env} stop_return={solved} {more}".strip(), f"{env}, `{more}`" if more else env
    return Case(label, arguments, episodes=episodes, solved=solved, first_seed=_FIRST_SEED)


def _with_and_without(env: str, steps: str, plain: str = _PLAIN) -> list[Case]:
    arguments = f"env={env} steps={steps}"
    return [
        Case(f"{env}, `steps={steps}`", arguments, first_seed=_FIRST_SEED),
        Case(f"{env}, the same with plain PPO", f"{arguments} {plain}", first_seed=_FIRST_SEED),
    ]


STUDIES = {
    # Gymnasium's thresholds. Pendulum, CliffWalking, Blackjack and POPGym have none, and no policy averages
    # Taxi's 8.
    "defaults": [
        _until_solved("CartPole-v1", 475),
        _until_solved("Acrobot-v1", -100),
        _until_solved("MountainCar-v0", -110),
        _until_solved("MountainCarContinuous-v0", 90),
        _until_solved("Pendulum-v1", -200),
        _until_solved("LunarLander-v3", 200),
        _until_solved("LunarLanderContinuous-v3", 200),
        _until_solved("BipedalWalker-v3", 300, "steps=3e6")._replace(first_seed=140),
        _until_solved("FrozenLake-v1", 0.7, episodes=1000),
        _until_solved("FrozenLake8x8-v1", 0.85, episodes=1000),
        _until_solved("Taxi-v4", 7),
        _until_solved("CliffWalking-v1", -20, episodes=1),
        Case(
            "Blackjack-v1, `steps=2e5`",
            "env=Blackjack-v1 steps=2e5",
            episodes=10_000,
            solved=-0.06,
            first_seed=_FIRST_SEED,
        ),
        _until_solved("popgym:popgym-RepeatPreviousEasy-v0", 0.95, "network.memory=64"),
    ],
    # No default was chosen on these tasks.
    "defaults-unseen": [
        *_with_and_without("InvertedDoublePendulum-v5", "1e5"),
        *_with_and_without("Reacher-v5", "1e5"),
        *_with_and_without("Pusher-v5", "3e5", _PLAIN_FOR_JOINTS),
        *_with_and_without("Humanoid-v5", "3e5", _PLAIN_FOR_JOINTS),
    ],
}
