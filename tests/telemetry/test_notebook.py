import os
import sys
from xml.etree import ElementTree

import pytest

from distrl.telemetry.notebook import LiveTable, run_table

NAME = "<b>$1 & $2"
KEYS = "env='levelled_envs:tensors', envs_per_actor=8, compile='eager', network={'hidden': [4]}"


def cells(page):
    table = ElementTree.fromstring(page)
    pairs = zip(table.iter("th"), table.iter("td"), strict=True)
    return {"directory": table.find("code").text} | {heading.text: cell.text for heading, cell in pairs}


def test_a_table_has_the_known_figures_and_users_text_stays_text():
    row = {"env_steps": 1200, "target_steps": 5000, "mean_return": None, "success_rate": 0.25}
    damaged = {"episodes": "<i>", "eval_return": float("nan"), "run_seconds": 1e99}
    shown = cells(run_table(f"{NAME}\x1b\udcff", "<script>", row | damaged)["text/html"])
    del shown["Time"]
    assert shown == {"directory": NAME, "Status": "<script>", "Steps": "1,200 of 5,000", "Success": "25.0%"}


def test_outside_a_notebook_nothing_is_shown_or_imported(capsys, monkeypatch):
    monkeypatch.delitem(sys.modules, "IPython", raising=False)
    LiveTable().finish("run", {"status": "finished"})
    assert capsys.readouterr() == ("", "") and "IPython" not in sys.modules


@pytest.mark.slow
def test_a_kernel_shows_one_table_for_each_run_and_updates_it_in_place(tmp_path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    sources = [
        f"import distrl, logging; distrl.train({KEYS}, steps=2000, run_dir={NAME!r})",
        f"with distrl.start({KEYS}, steps=1e9, run_dir='live') as run: next(run)\nrun",
        "distrl.train(env='Missing-v0')",
        f"logging.getLogger('distrl').setLevel('WARNING'); distrl.train({KEYS}, steps=1, run_dir={NAME!r});",
    ]
    statuses = []

    class Client(nbclient.NotebookClient):
        def process_message(self, message, *args):
            if message["msg_type"] == "update_display_data":
                statuses.append(cells(message["content"]["data"]["text/html"])["Status"])
            return super().process_message(message, *args)

    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    environment = os.environ | {"IPYTHONDIR": str(tmp_path / "ipython")}
    Client(notebook, allow_error_names=["InputError"], timeout=300).execute(env=environment)
    trained, started, refused, quiet = (
        [cells(one.data["text/html"]) for one in cell.outputs if "data" in one] for cell in notebook.cells
    )
    assert len(trained) == len(started) == 2 and trained[0] == trained[1] and started[0] == started[1]
    assert [trained[0][key] for key in ("directory", "Steps", "Success")] == [NAME, "2,048", "33.3%"]
    assert (refused, quiet) == ([{"directory": None, "Status": "failed"}], [])
    assert statuses[0] == "training"
    assert [one for one in statuses if one != "training"] == ["finished", "stopped", "failed"]
    assert statuses[statuses.index("stopped") - 1] == "training"
