"""Draws a line chart with matplotlib, as SVG whose colours and fonts come from page.css.

matplotlib is given only numbers and our own axis labels, so it cannot take a user's text for mathtext.
"""

import functools
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple
from xml.etree import ElementTree

import matplotlib.style
import numpy as np
from markupsafe import Markup
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure

from distrl.report.history import XMetric
from distrl.report.statistics import Band, Curve, downsample, mean_band

MAX_TEXT = 500  # characters of a name or value
_MAX_DOTS = 15  # a mean with this few points gets a dot at each
_TIME_UNITS = ((86400.0, "days"), (3600.0, "hours"), (60.0, "minutes"), (1.0, "seconds"))
_STYLE = {
    "svg.fonttype": "none",
    "font.size": 12,
    "axes.titley": 1,  # or the axes are measured to find room for a title
    **{f"axes.spines.{side}": False for side in ("left", "right", "top")},
    "axes.axisbelow": True,
    "axes.formatter.limits": (-9, 9),
    "axes.formatter.useoffset": False,
    "xtick.bottom": False,
    "ytick.left": False,
}


class Series(NamedTuple):
    """One group's curves of one metric, by the name of the run."""

    name: str
    css: str  # the classes that give it its colour and dashes
    averaged: dict[str, Curve]
    others: dict[str, Curve]  # of runs that the mean leaves out
    end: float  # the largest x that its runs have reached

    def curves(self) -> list[Curve]:
        return [*self.averaged.values(), *self.others.values()]


def chart_style() -> AbstractContextManager[None]:
    """Draw charts within this. It starts from the default style, which keeps the user's matplotlibrc out."""
    return matplotlib.style.context(["default", _STYLE])


def line_chart(title: str, series: Sequence[Series], x_metric: XMetric, is_large: bool) -> Markup:
    """A large chart shows every run, and a small one only those that its means do not cover."""
    size, points = ((540, 300), 250) if is_large else ((290, 185), 80)
    series = [_downsampled(one, points) for one in series]
    end = max(one.end for one in series)
    unit, x_label = _x_unit(x_metric, end)
    x_limits = 0, max(end / unit, 1e-3)
    tooltips: dict[str, str] = {}  # by the gid of a line

    axes = _empty_axes(*size)
    axes.set(xlim=x_limits, ylim=_y_limits(series))
    for one in series:
        band = mean_band(list(one.averaged.values()), points)
        if band:
            x, y = band.outline()
            axes.fill(x / unit, y, gid=f"series band {one.css}")
        for kind, name, (x, y) in _lines(one, band, is_large):
            gid = f"series {kind} {one.css} n{len(tooltips)}"
            tooltips[gid] = name
            axes.plot(x / unit, y, gid=gid, clip_on=False)
            if len(x) <= (_MAX_DOTS if kind == "mean" else 1):  # a round line of no length is a dot
                axes.vlines(x / unit, y, y, gid=f"series dots {one.css}", clip_on=False, zorder=3)
    root = _draw(axes, axes.yaxis, tooltips)
    root[:0] = _x_axis(size, x_label, x_limits)
    root.attrib |= {"role": "img", "aria-label": display_text(f"{title} by {x_label}")}
    return Markup(ElementTree.tostring(root, encoding="unicode"))


def display_text(text: str) -> str:
    """Shortens a user's text, and replaces characters such as those that reverse the direction of writing."""
    if len(text) > MAX_TEXT:
        text = f"{text[:MAX_TEXT]}…"
    return "".join(one if one.isprintable() else " " if one.isspace() else "\ufffd" for one in text)


def _downsampled(series: Series, points: int) -> Series:
    averaged, others = (
        {run: downsample(curve, points) for run, curve in curves.items()}
        for curves in (series.averaged, series.others)
    )
    return series._replace(averaged=averaged, others=others)


def _x_unit(x_metric: XMetric, end: float) -> tuple[float, str]:
    """The size of the x axis's unit, and the axis's label."""
    if x_metric == "env_steps":
        return 1.0, "environment steps"
    seconds, name = next((unit for unit in _TIME_UNITS if end >= 3 * unit[0]), _TIME_UNITS[-1])
    return seconds, f"wall time, {name}"


@functools.lru_cache
def _x_axis(size: tuple[int, int], label: str, limits: tuple[float, float]) -> list[ElementTree.Element]:
    """Many charts share it, and laying out its labels takes longer than drawing their lines."""
    axes = _empty_axes(*size)
    axes.set(xlabel=label, xlim=limits)
    return _draw(axes, axes.xaxis, {}).findall(".//g[@class='x']")


def _empty_axes(width: int, height: int) -> Axes:
    axes = _shared_axes(width, height)
    for artist in [*axes.lines, *axes.patches, *axes.collections]:  # the previous chart's
        artist.remove()
    return axes


@functools.cache
def _shared_axes(width: int, height: int) -> Axes:
    """Charts of one size share their axes, because making them and their ticks is slow."""
    figure = Figure((width / 72, height / 72), frameon=False)
    axes = figure.add_axes((64 / width, 42 / height, 1 - 80 / width, 1 - 52 / height))  # room for the labels
    axes.spines["bottom"].set_gid("base")
    axes.grid(clip_on=False)
    for axis, name, intervals in ((axes.xaxis, "x", 6), (axes.yaxis, "y", 7)):
        axis.set(gid=name, major_locator=ticker.MaxNLocator(intervals, steps=[1, 2, 5, 10]))
        axis.set_label_coords(0.5, -26 / (height - 52))  # or the ticks are measured again to place it
    return axes


def _y_limits(series: Sequence[Series]) -> tuple[float, float]:
    """The runs set the scale. With few seeds the interval is far wider than they are, and is cut off."""
    values = np.concatenate([curve.y for one in series for curve in one.curves()])
    low, high = ticker.Locator().nonsingular(values.min(), values.max())
    return low - (high - low) / 20, high + (high - low) / 20


def _tick_format(axis: Axis) -> ticker.Formatter:
    largest = np.abs(axis.get_view_interval()).max()
    if 1e-4 <= largest < 1e4:
        return ticker.ScalarFormatter()
    return ticker.EngFormatter(sep="") if 1e4 <= largest < 1e15 else ticker.StrMethodFormatter("{x:g}")


def _lines(series: Series, band: Band | None, shows_all_runs: bool) -> Iterator[tuple[str, str, Curve]]:
    """Each line's CSS class, tooltip and points."""
    for run, curve in series.others.items():
        yield "alone", run, curve
    if band is None:
        for run, curve in series.averaged.items():
            yield "mean" if len(series.averaged) == 1 else "alone", run, curve
        return
    for run, curve in series.averaged.items():
        if shows_all_runs:
            yield "run", run, curve
        if curve.x[-1] > band.x[-1]:  # it goes on after the mean has ended
            x = np.append(band.x[-1], curve.x[curve.x > band.x[-1]])
            yield "alone", run, Curve(x, np.interp(x, *curve))
    yield "mean", series.name, Curve(band.x, band.mean)


def _draw(axes: Axes, shown: Axis, tooltips: dict[str, str]) -> ElementTree.Element:
    """SVG with one axis. CSS classes replace the styles, so that dark mode and the legend's boxes work."""
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_visible(axis is shown)
    shown.set_major_formatter(_tick_format(shown))
    axes.figure.canvas.print_figure(file := io.StringIO(), format="svg")
    svg = re.sub(r"<(metadata|style).*?</\1>| (xmlns|style)=\"[^\"]*\"", "", file.getvalue(), flags=re.DOTALL)
    root = ElementTree.fromstring(svg)
    root.attrib = {"viewBox": root.attrib["viewBox"]}
    for group in root.findall(".//g[@id]"):
        gid = group.attrib.pop("id")
        group.set("class", gid)
        if gid in tooltips:
            ElementTree.SubElement(group, "title").text = display_text(tooltips[gid])
    for path in root.findall(".//path[@d]"):  # one decimal in place of six halves the page's size
        path.set("d", re.sub(r"(?<=\.\d)\d+|\s+(?=L)|(?<=L) ", "", path.attrib["d"]))
    return root
