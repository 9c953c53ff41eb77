"""Plots the beliefs that a policy visits, and the inputs that it sends at each."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from distrl.agent.policy import Policy
from distrl.capacity.rate import Rate, channel_of
from distrl.checkpoint.file import Checkpoint
from distrl.core.errors import InputError
from distrl.core.specs import Array
from distrl.envs.channels.channel import first_beliefs, input_probabilities, use_channel

_SUFFIXES = (".png", ".svg", ".pdf")
_BURN_IN_STEPS = 200
_STEPS = 5000
_MAX_PANELS = 5  # one for each of the likeliest states
_PANEL_INCHES = 3.6


def require_plottable(path: Path) -> None:
    """Called before training, so that a wrong path does not waste a run."""
    if path.suffix.lower() not in _SUFFIXES:
        raise InputError(f"--plot is '{path}', but should end in {', '.join(_SUFFIXES)}.")
    if os.path.isdir(path) or not os.path.isdir(path.parent):
        raise InputError(f"--plot is '{path}', but should name a file in a directory that exists.")


def plot_policy(checkpoint: Checkpoint, rate: Rate, path: Path) -> None:
    from matplotlib.figure import Figure

    beliefs, inputs = _simulate(checkpoint)
    shown = np.sort(np.argsort(-beliefs.mean(0))[:_MAX_PANELS])
    figure = Figure((_PANEL_INCHES * (1 + len(shown)), _PANEL_INCHES), dpi=150, layout="constrained")
    figure.suptitle(f"{rate.rate_bits:.5f} ± {rate.std_error:.5f} bits per use")
    first, *others = figure.subplots(1, 1 + len(shown))
    (_draw_histogram if beliefs.shape[1] <= 2 else _draw_simplex)(first, beliefs)
    for state, panel in zip(shown, others, strict=True):
        _draw_inputs(panel, state, beliefs[:, state], inputs[:, state])
    others[-1].legend(loc="center left", bbox_to_anchor=(1, 0.5), ncols=1 + inputs.shape[2] // 12)
    try:
        figure.savefig(path)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Give --plot another file.") from None


def _simulate(checkpoint: Checkpoint) -> tuple[Array, Array]:
    """The beliefs [step, state] on one long path, and u(x|s) at each [step, state, input]."""
    channel, policy = channel_of(checkpoint.config), Policy(checkpoint, False, None)
    beliefs, actions, rng, bits = [first_beliefs(channel, 1)], [], np.random.default_rng(0), np.zeros(1)
    for _ in range(_BURN_IN_STEPS + _STEPS):
        actions.append(policy.act(beliefs[-1][0], reward=bits[0]))
        bits, following = use_channel(channel, beliefs[-1], actions[-1], rng)
        beliefs.append(following)
    inputs = input_probabilities(channel, np.array(actions[_BURN_IN_STEPS:]))
    return np.concatenate(beliefs[_BURN_IN_STEPS:-1]), inputs


def _draw_histogram(panel: Any, beliefs: Array) -> None:
    panel.hist(beliefs[:, 0], np.linspace(0, 1, 101), weights=np.full(len(beliefs), 1 / len(beliefs)))
    panel.set(title="Visited beliefs", xlabel="z(0)", ylabel="share of steps")


def _draw_simplex(panel: Any, beliefs: Array) -> None:
    """Each state is a corner of a polygon. Beyond three, different beliefs may share a point."""
    corners = 1j * np.exp(-2j * np.pi * np.arange(beliefs.shape[1]) / beliefs.shape[1])
    points, counts = np.unique((beliefs @ corners).round(2), return_counts=True)
    panel.fill(corners.real, corners.imag, fill=False, edgecolor="grey")
    panel.scatter(points.real, points.imag, 4 + 800 * counts / len(beliefs), alpha=0.6)
    for state, corner in enumerate(1.17 * corners):
        panel.text(corner.real, corner.imag, state, ha="center", va="center")
    panel.set(title="Visited beliefs, by share of steps", aspect="equal", xlim=(-1.3, 1.3), ylim=(-1.3, 1.3))
    panel.set_axis_off()


def _draw_inputs(panel: Any, state: int, belief: Array, inputs: Array) -> None:
    """Leaves out the beliefs that rule the state out, since the input in that state is then never sent."""
    points = np.unique(np.column_stack([belief, inputs])[belief > 0.005].round(3), axis=0)
    for sent in range(inputs.shape[1]):
        panel.scatter(points[:, 0], points[:, 1 + sent], 14, label=f"x = {sent}")
    limits = (-0.03, 1.03)
    panel.set(title=f"Policy in state {state}", xlim=limits, ylim=limits)
    panel.set(xlabel=f"z({state})", ylabel=f"u(x | {state})")
