"""`python -m benchmarks.chaos [options] [key=value ...]`: train under faults, and check the run."""

import argparse
import asyncio
import contextlib
import json
import math
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.chaos.network import Unsupported, require_support
from benchmarks.chaos.schedule import ACTOR_FAULTS, FEWEST_FAULTS, FULL_FORM_SECONDS, LEARNER_FAULTS, plan
from benchmarks.process import DISTRL


class Work(NamedTuple):
    settings: str
    least_steps: int
    score: float
    figure: str = "mean_return"
    evaluation: str = ""


# A build in the background, or a replay that is still filling, would look like a leak.
_SHARED = "checkpoint_seconds=2 compile=traced learner_threads=1 device=cpu"
WORKS = {
    # Returns here never become equal, as they do on a solved CartPole.
    "ppo": Work(
        "env=Acrobot-v1 envs_per_actor=4 ppo.rollout_length=64 ppo.epochs=4 ppo.entropy_weight=0.001 "
        "record=true record_every=100",
        least_steps=200_000,
        score=-100,
    ),
    "ddpg": Work(
        "env=Pendulum-v1 algorithm=ddpg gamma=0.98 network.hidden=[64,64] ddpg.replay_size=20000 "
        "ddpg.updates_per_step=0.5 record=true record_every=100",
        least_steps=30_000,
        score=-200,
    ),
    # With search, even an untrained network would beat this opponent.
    "alphazero": Work(
        "env=distrl/TicTacToe-v0 algorithm=alphazero envs_per_actor=32 network.hidden=[128,128] "
        "alphazero.random_moves=0.3 alphazero.replay_size=20000",
        least_steps=100_000,
        score=0.9,
        figure="score",
        evaluation="--simulations=0 --opponent=random",
    ),
    # The pool fills early and keeps changing, so a leak of past versions would show.
    "self-play": Work(
        "env=distrl/TicTacToe-v0 algorithm=ppo envs_per_actor=8 ppo.rollout_length=32 ppo.batch_size=1024 "
        "network.hidden=[64,64] opponents.every=4000",
        least_steps=200_000,
        score=0.85,
        figure="score",
        evaluation="--opponent=random",
    ),
}
_EPISODES = 200


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.chaos", description="Train under faults.")
    parser.add_argument("settings", nargs="*", metavar="key=value", help="for the learner")
    parser.add_argument("--algorithm", choices=WORKS, default="ppo")
    parser.add_argument("--seconds", type=float, default=600, help="default: %(default)s")
    parser.add_argument("--faults", type=int, help="default: one for every 5 seconds")
    kinds = ACTOR_FAULTS + LEARNER_FAULTS
    parser.add_argument("--only", action="append", choices=kinds, help="leave out faults of other kinds")
    parser.add_argument("--seed", type=int, default=0, help="of the schedule and the run")
    parser.add_argument("--score", type=float, help="to reach, for an environment of your own")
    parser.add_argument("--least-steps", type=int, help="to train on, even if the time is up")
    parser.add_argument("--keep", action="store_true", help="keep the logs and the run even if all is well")
    options = parser.parse_intermixed_args()
    if not 0 < options.seconds < math.inf:
        parser.error("--seconds should be above 0")
    if options.faults is None:
        options.faults = max(FEWEST_FAULTS, round(options.seconds / 5))
    if options.faults < FEWEST_FAULTS:
        parser.error(f"--faults should be at least {FEWEST_FAULTS}, for one of each kind")
    return options


def _tell(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def _passes(options: argparse.Namespace, directory: Path) -> bool:
    from benchmarks.chaos import checks, cluster, trial  # these import modules that only Linux has

    work, began = WORKS[options.algorithm], time.monotonic()
    settings = [*_SHARED.split(), *work.settings.split(), f"seed={options.seed}", *options.settings]
    faults = plan(options.seconds, options.faults, options.seed)
    faults = [fault for fault in faults if not options.only or fault.kind in options.only]
    least_steps = work.least_steps if options.least_steps is None else options.least_steps
    record = None
    try:
        with contextlib.ExitStack() as resources:
            running = cluster.Cluster(settings, directory, resources)
            asyncio.run(trial.conduct(running, faults, options.seconds, least_steps, _tell))
        record = running.record
    except* cluster.Broken as broken:
        print(f"FAILED  {broken.exceptions[0]}")
    if not record:
        return False
    evaluation = [*DISTRL, "eval", str(directory / "run"), "--json", f"--episodes={_EPISODES}"]
    if played := subprocess.run([*evaluation, *work.evaluation.split()], stdout=subprocess.PIPE).stdout:
        record.score = json.loads(played)[work.figure]
    least_score = work.score if options.score is None else options.score
    verdicts = checks.check_all(record, len(faults), least_score, options.seconds >= FULL_FORM_SECONDS)
    print(f"{options.algorithm}, seed {options.seed}, {time.monotonic() - began:.0f} s")
    for name, figures, problems in verdicts:
        print(f"{'FAILED' if problems else 'ok':8}{name:16}{figures}")
        for problem in list(dict.fromkeys(problems))[:5]:
            print(f"{'':24}{problem}")
    return not any(verdict.problems for verdict in verdicts)


def main() -> int:
    options = _options()
    try:
        require_support()
    except Unsupported as error:
        _tell(f"error: {error}")
        return 2
    directory = Path(tempfile.mkdtemp(prefix="distrl-chaos-")).resolve()
    _tell(f"The logs are in {directory}")
    try:
        passed = _passes(options, directory)
    except KeyboardInterrupt:
        return 130
    if passed and not options.keep:
        shutil.rmtree(directory)
    else:
        _tell(f"The logs and the run stay in {directory}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
