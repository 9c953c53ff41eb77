"""`distrl export`."""

import importlib.util
from pathlib import Path
from typing import Annotated

import typer

from distrl.cli.terminal import results_only_on_stdout
from distrl.cli.threads import default_to_one_thread
from distrl.core.errors import InputError


def export(
    run_dir: Annotated[str, typer.Argument(metavar="RUN_DIR")],
    out: Annotated[Path, typer.Argument(metavar="OUT.onnx")],
    checkpoint: Annotated[str, typer.Option(metavar="latest|best")] = "latest",
) -> None:
    """Write a run's policy as one ONNX file, from raw observations to actions."""
    out = out.expanduser()
    _require_place(out)
    if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
        raise InputError("distrl export needs the export extra. Run `pip install onnx onnxruntime`.")
    default_to_one_thread()
    from distrl.runtime.policy import load_checkpoint

    with results_only_on_stdout():
        stored = load_checkpoint(run_dir, checkpoint)
        from distrl.export import writing  # torch is slow to import, so a wrong RUN_DIR is refused first

        interface = writing.export(stored, out)
    print(f"Wrote {out}: the policy after {stored.progress.env_steps:,} steps, checked against load_policy.")
    for side, ports in (("input", interface.inputs), ("output", interface.outputs)):
        for name, port in ports.items():
            print(f"  {side:6}  {name}  {port.dtype}[{', '.join(map(str, ('batch', *port.shape)))}]")


def _require_place(out: Path) -> None:
    """The suffix keeps a slip from replacing another kind of file."""
    if out.suffix.lower() != ".onnx":
        raise InputError(f"The file to write is '{out}', but its name should end in .onnx.")
    try:
        is_free = out.parent.is_dir() and not out.is_dir()
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}.") from None
    if not is_free:
        raise InputError(f"Cannot write {out}. Name a file in a directory that exists.")
