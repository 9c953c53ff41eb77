import itertools
import math
import os
import re
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from written_runs import write_run

from distrl.cli.commands.report import report
from distrl.core.errors import InputError
from distrl.report.svg import _shared_axes, _x_axis

pytestmark = pytest.mark.filterwarnings("error")
FIXTURES = Path(__file__).parents[1] / "fixtures"


class Page(HTMLParser):
    def __init__(self, *directories):
        super().__init__()
        report(list(directories), None)
        self.elements, self.text = [], ""
        self.source = Path("report.html").read_text(encoding="utf-8")
        self.feed(self.source)

    def handle_starttag(self, name, attributes):
        self.elements.append({"element": name, "text": "", **dict(attributes)})

    def handle_endtag(self, name):
        self.elements.append({"element": f"/{name}", "text": ""})

    def handle_data(self, data):
        self.elements[-1]["text"] += data
        self.text += data

    def charts(self):
        return [
            ElementTree.fromstring(svg) for svg in re.findall(r"<svg viewBox.*?</svg>", self.source, re.S)
        ]

    def drawn(self, kind):
        """The first such path of the first chart, in the units that its axes' labels give."""
        chart = self.charts()[0]
        path = next(group for group in chart.iter("g") if kind in group.get("class", "").split())
        x, y = points(path).T
        return np.polyval(np.polyfit(*ticks(chart, "x"), 1), x), np.polyval(
            np.polyfit(*ticks(chart, "y"), 1), y
        )


def points(group):
    return np.array(re.findall(r"-?[\d.]+", group.find(".//path").get("d")), float).reshape(-1, 2)


def ticks(chart, axis):
    """The positions of the axis's grid lines, and the values that their labels say."""
    lines = [tick for tick in chart.find(f".//g[@class='{axis}']") if tick.find(".//path") is not None]
    as_python = str.maketrans({"\N{MINUS SIGN}": "-", "k": "e3", "M": "e6", "G": "e9"})
    values = [float(tick.find(".//text").text.translate(as_python)) for tick in lines]
    return np.array([points(tick)[0, "xy".index(axis)] for tick in lines]), np.array(values)


def test_the_table_and_the_chart_show_the_mean_and_its_interval():
    for seed, returns in enumerate(([0, 10], [1, 20], [2, 30])):
        write_run(f"grid/{seed}", returns, seed=seed)
    write_run("grid/3", [15], "failed", seed=3)
    page = Page("grid")
    assert "20.00 ± 24.84 (n=3 of 4)" in page.text  # 4.303 * 10 / sqrt(3)
    assert "the means leave out 1 of 4 runs (1 failed)" in page.text
    x, y = page.drawn("mean")
    assert (x, y) == (pytest.approx([100, 200], abs=0.5), pytest.approx([1, 20], abs=0.1))
    assert page.drawn("band")[1] == pytest.approx([3.48, 44.84, -4.84, -1.48], abs=0.1)


def test_hostile_text_stays_text():
    evil = "\"'></title></style><script>alert(1)</script><img src=x onerror=alert(2)>&amp;"
    rows = [{evil: n, f"phase_seconds/{evil}": 1, f"env_info/{evil}": n, "\ud800\u202e": n} for n in (1, 2)]
    write_run("all/<img src=x onerror=alert(3)>", rows=rows, env=evil, seed=evil, env_args={evil: evil})
    write_run("all/b", status=evil, env=evil, algorithm="planted:Algorithm", env_args={evil: "x" * 100_000})
    Path("planted.py").write_text("open('imported', 'w')")
    page = Page("all")
    assert not {"script", "img", "a", "link"} & {one["element"] for one in page.elements}
    assert not any(name.startswith("on") or name in ("src", "href") for one in page.elements for name in one)
    assert f"env_args.{evil}" in page.text and "<img src=x onerror=alert(3)>" in page.text
    assert "\u202e" not in page.source and len(page.source) < 50_000
    assert not os.path.exists("imported")


@pytest.mark.slow
def test_runs_in_any_state_share_a_page():
    write_run("all/empty", [], "failed")
    write_run("all/no-episode", [None], seed=1)
    write_run("all/diverged", [math.nan] * 2, env="B-v1", rows=[{"value_loss": math.inf}] * 2)
    write_run("all/extreme", [-1e99, 1e99], env="C-v1", rows=[{"kl": 5e-324, "run_seconds": -1}, {"kl": 0}])
    write_run("all/flat", [0, 0], env=["not", "text"], algorithm={"a": 1}, ppo={1: {2: None}})
    (write_run("all/garbled") / "config.yaml").write_text("env: [")
    Path("all/garbled/summary.json").write_text('{"status": ["finished"], "eval_return": "much"}')
    page = Page("all", str(FIXTURES))
    for expected in (
        "no rows of metrics",
        "No episode has ended",
        "not valid YAML",
        "Pendulum-v1",
        "critic_loss",
    ):
        assert expected in page.text
    assert not any("n" in one["d"] for one in page.elements if "d" in one)  # no nan and no inf


def test_of_too_many_groups_the_best_are_drawn_and_all_are_listed():
    for number in range(26):
        write_run(f"all/{number}", [number], gamma=number)
    page = Page("all")
    assert sum(one["element"] == "label" for one in page.elements) == 24
    assert "24 of its 26 groups" in page.text
    assert [one["text"] for one in page.elements if one["element"] == "span" and "gamma" in one["text"]] == [
        f"gamma={number} " for number in range(2, 26)
    ]


@pytest.mark.parametrize(
    ("low", "high"),
    [(0, 1e6), (0, 2.4e9), (-1600, -120), (0.99, 1.0), (1e-9, 7e-9), (1e-5, 3e-4), (21000, 21001), (5, 5)],
)
def test_an_axis_has_a_few_labels_that_say_their_values(low, high):
    write_run("run", [low, high])
    chart = Page("run").charts()[0]
    positions, values = ticks(chart, "y")
    assert 2 <= len(values) <= 7
    expected = np.polyval(np.polyfit(values - low, positions, 1), [0, high - low])
    assert points(chart.find(".//g[title]"))[:, 1] == pytest.approx(expected, abs=0.3)
    assert np.diff(values) == pytest.approx(values[1] - values[0], rel=1e-9, abs=0)


def test_a_name_is_not_taken_for_mathtext_or_hidden_for_its_underscore():
    name = r"_cost $\oops$"
    write_run(f"all/{name}", rows=[{name: 1}, {name: 2}])
    page = Page("all")
    assert [chart.find(".//title").text for chart in page.charts()] == [name] * 3
    assert name in [one["text"] for one in page.elements if one["element"] == "b"]


def test_a_chart_holds_nothing_of_the_one_before():
    write_run("all/a", [1e6, 2e6, 3e6]), write_run("all/b", [1, 2], env="B-v1")
    chart = Page("all").charts()[-1]
    assert [title.text for title in chart.iter("title")] == ["b"]
    assert len(chart.findall(".//g[@class='series dots k0 c0 d0']/path")) == 2
    assert ticks(chart, "y")[1].max() == 2


def test_the_users_matplotlib_settings_change_nothing():
    write_run("run")
    plain = ticks(Page("run").charts()[0], "y")
    _shared_axes.cache_clear()
    _x_axis.cache_clear()
    with matplotlib.rc_context({"text.usetex": True, "savefig.bbox": "tight", "ytick.labelleft": False}):
        np.testing.assert_array_equal(ticks(Page("run").charts()[0], "y"), plain)


def test_the_legend_and_the_style_sheet_can_reach_every_line():
    for seed in range(4):
        write_run(f"all/{seed}", [seed, 5], seed=seed, gamma=seed % 2)
    page = Page("all")
    assert [one["class"] for one in page.elements if one["element"] == "label"] == ["k0 c0 d0", "k1 c1 d0"]
    classes = [one["class"].split() for one in page.elements if "series" in one.get("class", "")]
    assert {(names[1], names[2]) for names in classes} == set(
        itertools.product(["band", "run", "mean", "dots"], ["k0", "k1"])
    )
    assert not any("style" in one or one["element"] == "use" for one in page.elements)


def test_no_other_file_is_overwritten():
    write_run("run")
    Path("report.html").write_text("mine")
    for out, message in ((None, "not a distrl report"), ("run/metrics.jsonl", "ends in .html")):
        with pytest.raises(InputError, match=message):
            report(["run"], out)
    with pytest.raises(InputError, match="Cannot write"):
        report(["run"], "report.html/inside.html")
    assert Path("report.html").read_text() == "mine"
    report(["run"], "report.html")
    report(["run"], None)


def test_the_command_needs_neither_torch_nor_scipy(commands):
    ran = commands.python("-X", "importtime", "-m", "distrl", "report", FIXTURES, "--out", "new/all.html")
    assert "Wrote new/all.html" in ran.ends_with(0).out
    assert not re.search(r"\| +(torch|scipy)$", ran.err, re.MULTILINE)
    assert "://" not in Path("new/all.html").read_text(encoding="utf-8")


def test_success_has_a_column_and_curves_only_in_a_run_that_reports_it():
    rows = [{"success_rate": rate, "env_final_info/level": 2 * rate} for rate in (0.25, 0.75)]
    page = Page(write_run("with", rows=rows))
    assert all(text in page.text for text in ("Training success", "0.7500", "env_final_info/level"))
    assert "success" not in Page(write_run("without", rows=[{"success_rate": None}] * 2)).text
