"""Run directories with chosen metrics, written without training."""

import json
from pathlib import Path

import yaml


def write_run(path, returns=(1.0, 2.0), status="finished", rows=None, **keys):
    """A row for each return, 100 steps and 2 seconds apart. `rows` adds to them."""
    path = Path(path)
    path.mkdir(parents=True)
    config = {"env": "A-v1", "algorithm": "ppo", "seed": 0, "run_dir": str(path), **keys}
    (path / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    lines = (
        {"format": 1, "env_steps": 100 * n, "policy_version": n, "run_seconds": 2.0 * n, "mean_return": value}
        | (rows[n - 1] if rows else {})
        for n, value in enumerate(returns, 1)
    )
    (path / "metrics.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    if status:
        (path / "summary.json").write_text(json.dumps({"status": status}))
    return path
