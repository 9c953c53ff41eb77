"""`distrl export`."""

from pathlib import Path
from typing import Annotated

import typer

from distrl.cli.commands.evaluation import CheckpointName
from distrl.cli.process import default_to_one_thread, results_only_on_stdout
from distrl.core.garbage import collections_paused


def export(
    run_dir: Annotated[str, typer.Argument(metavar="RUN_DIR")],
    out: Annotated[Path, typer.Argument(metavar="OUT.onnx")],
    checkpoint: CheckpointName = "latest",
    policy: Annotated[str | None, typer.Option(metavar="NAME", help="Which of several policies.")] = None,
) -> None:
    """Write a run's policy as one ONNX file, from raw observations to actions."""
    default_to_one_thread()
    from distrl.agent.policy import load_checkpoint
    from distrl.export.target import checked_path

    out = checked_path(out)
    with results_only_on_stdout():
        stored = load_checkpoint(run_dir, checkpoint).of_policy(policy)
        with collections_paused():
            from distrl.export import writing  # torch is slow to import, so a wrong RUN_DIR is refused first

        interface = writing.export(stored, out)
    print(f"Wrote {out}: the policy after {stored.progress.env_steps:,} steps, checked against load_policy.")
    for side, ports in (("input", interface.inputs), ("output", interface.outputs)):
        for name, port in ports.items():
            print(f"  {side:6}  {name}  {port.dtype}[{', '.join(map(str, ('batch', *port.shape)))}]")
