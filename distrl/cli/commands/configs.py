"""`distrl check` and `distrl presets`."""

from typing import Annotated

import typer

from distrl.cli.terminal import results_only_on_stdout

ConfigArguments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[CONFIG] [key=value ...]", help="A YAML file or a preset, and keys that override it."
    ),
]


def check(arguments: ConfigArguments = None) -> None:
    """Validate a config, try its environment, and print the resolved config."""
    from distrl.runtime.config import yaml_text
    from distrl.runtime.config.sources import from_command_line
    from distrl.runtime.rehearsal import rehearse

    with results_only_on_stdout():
        config, parts = rehearse(from_command_line(arguments or []))
    print(yaml_text.dump(config.plain()), end="")
    inputs = ", ".join(f"{name} {column}" for name, column in parts.views.inputs.acting.items())
    for comment in (
        f"To the policy: {parts.connectors}",
        f"Its inputs: {inputs}",
        f"Back: {parts.action_connectors}",
    ):
        print("#", "".join(filter(str.isprintable, comment)))


def presets() -> None:
    """List the configs that ship with distrl."""
    from distrl.runtime.config import sources

    for name, path in sources.presets().items():
        print(f"{name:<22}{path.read_text().splitlines()[0].removeprefix('# ')}")
