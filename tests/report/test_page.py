import math
import os
import re
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from written_runs import write_run

from distrl.cli.commands.report import report
from distrl.core.errors import InputError
from distrl.report.numbers import axis

pytestmark = pytest.mark.filterwarnings("error")
FIXTURES = Path(__file__).parents[1] / "fixtures"


class Page(HTMLParser):
    def __init__(self, *places):
        super().__init__()
        report(list(places), None)
        self.elements, self.text = [], ""
        self.source = Path("report.html").read_text(encoding="utf-8")
        self.feed(self.source)

    def handle_starttag(self, name, attributes):
        self.elements.append({"element": name, "text": "", **dict(attributes)})

    def handle_data(self, data):
        self.elements[-1]["text"] += data
        self.text += data

    def drawn(self, kind):
        """The first such path of the first chart, in the units that its axes' labels give."""

        def scale(name):
            ticks = [one for one in chart if one.get("class") == name and one["text"][-1].isdigit()]
            places = [10 * float(one[name].rstrip("%")) for one in ticks]
            return np.poly1d(np.polyfit(places, [float(one["text"]) for one in ticks], 1))

        starts = [n for n, one in enumerate(self.elements) if one["element"] == "figure"]
        chart = self.elements[starts[0] : starts[1]]
        path = next(one["d"] for one in chart if one.get("class") == kind)
        x, y = np.array(re.findall(r"-?\d+", path), float).reshape(-1, 2).T
        return scale("x")(x), scale("y")(y)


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
    ticks = axis(low, high, 6).ticks
    read = [float(text.replace("k", "e3").replace("M", "e6").replace("G", "e9")) for text in ticks.values()]
    assert 2 <= len(ticks) <= 6 and read == pytest.approx(list(ticks), rel=1e-9, abs=0)


def test_no_other_file_is_overwritten():
    write_run("run")
    Path("report.html").write_text("mine")
    for out, message in ((None, "no report of distrl's"), ("run/metrics.jsonl", "ends in .html")):
        with pytest.raises(InputError, match=message):
            report(["run"], out)
    with pytest.raises(InputError, match="Cannot write"):
        report(["run"], "report.html/inside.html")
    assert Path("report.html").read_text() == "mine"
    report(["run"], "report.html")
    report(["run"], None)


def test_the_command_needs_neither_torch_nor_a_plotting_library(commands):
    ran = commands.python("-X", "importtime", "-m", "distrl", "report", FIXTURES, "--out", "new/all.html")
    assert "Wrote new/all.html" in ran.ends_with(0).out
    assert not re.search(r"\| +(torch|matplotlib|scipy)$", ran.err, re.MULTILINE)
    assert "://" not in Path("new/all.html").read_text(encoding="utf-8")
