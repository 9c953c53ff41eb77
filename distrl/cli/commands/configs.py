"""`distrl check` and `distrl presets`."""

from typing import TYPE_CHECKING, Annotated

import typer

from distrl.cli.process import results_only_on_stdout
from distrl.core.garbage import collections_paused
from distrl.core.printing import printable

if TYPE_CHECKING:
    from distrl.config.sources import UserConfig

ConfigArguments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[CONFIG] [key=value ...]", help="A YAML file or a preset, and keys that override it."
    ),
]


def check(arguments: ConfigArguments = None) -> None:
    """Validate a config, try its environment, and print the resolved config. A grid has one per cell."""
    with collections_paused():
        from distrl.config.grid import Grid, plan

    planned = plan(arguments or [])
    if not isinstance(planned, Grid):
        print(_checked_config(planned), end="")
        return
    documents = []
    for cell in planned.cells:
        with cell.named_in_errors():
            documents.append(f"--- {_comment(cell.label)}{_checked_config(cell.given)}")
    print(*documents, sep="", end="")


def presets() -> None:
    """List the configs that ship with distrl."""
    from distrl.config import sources

    for name, path in sources.presets().items():
        print(f"{name:<24}{path.read_text('utf-8').splitlines()[0].removeprefix('# ')}")


def _checked_config(given: "UserConfig") -> str:
    """The resolved config as YAML, with comments that list its connectors."""
    from distrl.config import yaml_text
    from distrl.core.specs import CRITIC
    from distrl.learner.api import dry_run

    with results_only_on_stdout():
        config, policies = dry_run(given)
    notes = []
    for policy, parts in policies.items():
        inputs = ", ".join(
            f"{name} {one}" for name, one in parts.views.inputs.acting.items() if name != CRITIC
        )
        notes.append(f"To the policy{f' {policy}' * (len(config.policies) > 1)}: {parts.connectors}")
        notes += f"Its inputs: {inputs}", f"Back: {parts.action_connectors}"
    if critic := [*config.critic_keys, *["the central state"] * config.central_critic]:
        notes.append(f"Only to the critic: {', '.join(critic)}")
    return yaml_text.dump(config.plain()) + "".join(map(_comment, notes))


def _comment(text: str) -> str:
    return f"# {printable(text)}\n"
