"""A line chart in SVG. Its lines stretch to any width, while its text keeps its size."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from distrl.core.specs import Array
from distrl.report.history import Clock
from distrl.report.markup import Markup, tag
from distrl.report.numbers import Axis, axis, time_unit
from distrl.report.statistics import Band, Curve, band, thinned

POINTS, SMALL_POINTS = 250, 80  # of a line
_SIDE = 1000  # of the square that lines are drawn in
_MARKED_UP_TO = 15  # a line of so few points shows each

Curves = dict[str, Curve]  # by the name of the run


class Series(NamedTuple):
    name: str
    style: str  # its CSS classes
    averaged: Curves
    others: Curves
    end: float  # how far its runs have come, on the chart's clock

    def curves(self) -> list[Curve]:
        return [*self.averaged.values(), *self.others.values()]


def line_chart(title: str, caption: str, series: Sequence[Series], clock: Clock, is_large: bool) -> Markup:
    def thin(curves: Curves) -> Curves:
        return {run: thinned(curve, points) for run, curve in curves.items()}

    points = POINTS if is_large else SMALL_POINTS
    series = [one._replace(averaged=thin(one.averaged), others=thin(one.others)) for one in series]
    curves = [curve for one in series for curve in one.curves()]
    end = max(*(one.end for one in series), *(curve.x[-1] for curve in curves))
    unit, unit_name = time_unit(end) if clock == "run_seconds" else (1.0, "")
    # The runs set the scale. With few seeds the interval is far wider than they are, and is cut off.
    low, high = min(curve.y.min() for curve in curves), max(curve.y.max() for curve in curves)
    room = (high - low) / 20
    plot = _Plot(axis(0, max(end / unit, 1e-3), 6), axis(low - room, high + room, 7), unit)
    means = [(one, band(list(one.averaged.values()), points)) for one in series]
    x_name = f"wall time, {unit_name}" if unit_name else "environment steps"
    drawing = tag(
        "svg",
        plot.grid(),
        _layer("bands", (tag("g", plot.interval(mean), class_=one.style) for one, mean in means if mean)),
        _layer("lines", (tag("g", plot.lines(one, mean, is_large), class_=one.style) for one, mean in means)),
        tag("text", x_name, x="50%", y="100%", dy=36, class_="x"),
        role="img",
        aria_label=f"{title} by {x_name}",
    )
    heading = tag("figcaption", tag("b", title), tag("span", caption) if caption else None)
    return tag("figure", heading, tag("div", drawing, class_="plot"))


def _layer(name: str, groups: Iterable[Markup]) -> Markup:
    return tag("svg", groups, viewBox=f"0 0 {_SIDE} {_SIDE}", preserveAspectRatio="none", class_=name)


class _Plot(NamedTuple):
    x: Axis
    y: Axis
    x_unit: float

    def grid(self) -> Iterator[Markup]:
        for value, text in self.y.ticks.items():
            y = f"{100 * (self.y.high - value) / (self.y.high - self.y.low):.1f}%"
            yield tag("line", x2="100%", y1=y, y2=y)
            yield tag("text", text, x=-8, y=y, dy=4, class_="y")
        for value, text in self.x.ticks.items():
            x = f"{100 * (value - self.x.low) / (self.x.high - self.x.low):.1f}%"
            yield tag("line", x1=x, x2=x, y2="100%")
            yield tag("text", text, x=x, y="100%", dy=17, class_="x")
        yield tag("line", x2="100%", y1="100%", y2="100%", class_="base")

    def interval(self, mean: Band) -> Markup:
        x = np.concatenate([mean.x, mean.x[::-1]])
        y = np.concatenate([mean.mean + mean.margin, (mean.mean - mean.margin)[::-1]])
        return tag("path", d=Markup(f"M{' '.join(self._points(x, y))}z"), class_="band")

    def lines(self, series: Series, mean: Band | None, shows_all_runs: bool) -> Iterator[Markup]:
        for run, curve in series.others.items():
            yield from self._line(curve, "alone", run)
        for run, curve in series.averaged.items():
            if mean is None:
                yield from self._line(curve, "mean" if len(series.averaged) == 1 else "alone", run)
                continue
            if shows_all_runs:
                yield from self._line(curve, "run", run)
            if curve.x[-1] > mean.x[-1]:
                x = np.append(mean.x[-1], curve.x[curve.x > mean.x[-1]])
                yield from self._line(Curve(x, np.interp(x, *curve)), "alone", run)
        if mean:
            yield from self._line(Curve(mean.x, mean.mean), "mean", series.name)

    def _line(self, curve: Curve, kind: str, name: str) -> Iterator[Markup]:
        points = self._points(*curve)
        yield tag("path", tag("title", name), d=Markup(f"M{' '.join(points)}"), class_=kind)
        if len(points) <= (_MARKED_UP_TO if kind == "mean" else 1):
            yield tag("path", d=Markup("".join(f"M{point}h0" for point in points)), class_="dots")

    def _points(self, x: Array, y: Array) -> list[str]:
        across = _SIDE * (x / self.x_unit - self.x.low) / (self.x.high - self.x.low)
        down = _SIDE * (self.y.high - y) / (self.y.high - self.y.low)
        places = np.stack([across, down], 1).clip(-10 * _SIDE, 10 * _SIDE).round().astype(int)
        return [f"{left} {top}" for left, top in places.tolist()]
