"""The entry point: registers the commands, and turns an error into a message and an exit status."""

import gc
import logging
import sys

import typer

from distrl.cli.commands import (
    actors,
    capacity,
    configs,
    datasets,
    evaluation,
    export,
    ope,
    play,
    report,
    status,
    training,
)
from distrl.cli.process import log_to_stderr, utf8_stdout
from distrl.core.errors import DistrlError
from distrl.core.processes import restart_with_fixed_hashes

log = logging.getLogger(__name__)

app = typer.Typer(
    help="Actor-learner reinforcement learning. Start with: distrl train env=CartPole-v1",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("train")(training.train)
app.command("eval")(evaluation.evaluate)
app.command("report")(report.report)
app.command("ope")(ope.ope)
app.command("to-minari")(datasets.to_minari)
app.command("play")(play.play)
app.command("capacity")(capacity.capacity)
app.command("export")(export.export)
app.command("check")(configs.check)
app.command("presets")(configs.presets)
app.command("learner")(training.learner)
app.command("actor")(actors.actor)
app.command("keygen")(actors.keygen)
app.command("status")(status.status)


def main() -> None:
    if sys.argv[1:2] in (["eval"], ["play"], ["actor"]):
        restart_with_fixed_hashes()
    log_to_stderr()
    try:
        with utf8_stdout():
            app(prog_name="distrl")
    except DistrlError as error:
        log.error("%s", error)
        sys.exit(error.exit_status)
    finally:
        gc.freeze()  # skips the garbage collection at exit, which is slow once torch is imported
