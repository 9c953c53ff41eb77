"""`python -m benchmarks.ope.million`: the time and memory of `distrl ope` on a million steps."""

import json
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.process import DISTRL, run
from distrl.datasets.opening import open_dataset

_TASKS = ("CartPole-v1", "Pendulum-v1", "HalfCheetah-v5")
_STEPS = 1_020_000  # a little more, since unfinished episodes are not recorded


def write_csv(run_dir: Path, path: Path) -> None:
    logs = open_dataset(str(run_dir), {}, False, lambda share: None)
    obs, is_cut = logs.obs["obs"], logs.is_cut[logs.episode]
    vectors = [
        f"{name}_{i}" for name, one in (("obs", obs), ("action", logs.action)) for i in range(one.shape[1])
    ]
    header = ",".join(["episode_id", *vectors, "reward", "terminated", "truncated", "action_prob"])
    ends = logs.is_last & ~is_cut, logs.is_last & is_cut
    table = np.column_stack([logs.episode, obs, logs.action, logs.reward, *ends, np.exp(logs.log_prob)])
    np.savetxt(path, table, "%.8g", ",", header=header, comments="")


if __name__ == "__main__":
    print("| Logs | Steps | Seconds | Peak MiB | Converged |\n|---|---|---|---|---|")
    for env in _TASKS:
        with tempfile.TemporaryDirectory() as directory:
            run_dir, table = Path(directory, "run"), Path(directory, "logs.csv")
            run([*DISTRL, "train", f"env={env}", f"steps={_STEPS}", "record=true", f"run_dir={run_dir}"])
            write_csv(run_dir, table)
            for form, dataset in (("recording", run_dir), ("CSV", table)):
                outcome = run([*DISTRL, "ope", str(dataset), "--policy", str(run_dir), "--json"])
                summary = json.loads(outcome.stdout)
                print(
                    f"| {env}, {form} | {summary['steps']:,} | {outcome.seconds:.0f} | "
                    f"{outcome.peak_mib:,.0f} | {'yes' if summary['model']['converged'] else 'no'} |",
                    flush=True,
                )
