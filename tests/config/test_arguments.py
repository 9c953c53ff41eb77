"""`env_args` arrive as they were given."""

import collections
import enum
import json
import re
from pathlib import Path

import msgpack
import numpy as np
import pytest

from distrl.agent.resolution import Request
from distrl.config import yaml_text
from distrl.config.grid import plan
from distrl.config.sources import UserConfig, from_command_line, gather
from distrl.config.validation import validate
from distrl.core.errors import InputError

FIXTURES = Path(__file__).parents[1] / "fixtures"
# config-2.yaml holds these.
VALUES = {
    "costs": {0: 1.0, (1, 2): None, "0": True},
    "size": (3, [3, ()]),
    "walls": [{(0, 1)}, frozenset({2})],
    "map": np.arange(6, dtype=np.uint8).reshape(2, 3),
    "weights": np.float32([0.1, np.inf, np.nan]),
    "empty": [np.zeros((0, 2), bool), {}],
    "letters": np.array(["S", "FF"]),
    "numbers": [np.float32(0.1), np.int64(3), np.True_, -float("inf"), 2**70, 1e3, range(1, 9, 2)],
    "texts": ["None", "(3, 3)", "(a", "b)", "no", "1e3", b"\0\xff", Path("maps/a")],
}


def test_values_from_python_keep_their_types_on_the_wire_in_a_checkpoint_and_in_the_stored_config(tmp_path):
    config = validate(gather(None, {"env": "A-v1", "env_args": VALUES}))
    (tmp_path / "stored.yaml").write_text(yaml_text.dump(config.plain()))
    arrivals = [
        config,
        validate(UserConfig(msgpack.unpackb(msgpack.packb(config.plain())))),
        validate(UserConfig(json.loads(json.dumps(config.plain(), allow_nan=False)))),
        validate(from_command_line(["stored.yaml"])),
        validate(from_command_line([str(FIXTURES / "config-2.yaml")])),
    ]
    assert [repr(one.env_args) for one in arrivals] == [repr(VALUES)] * 5


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("None", None),
        ("'None'", "None"),
        ("(3,3)", (3, 3)),
        ("(3,)", (3,)),
        ("[(0, 1), (a, ('b)', None))]", [(0, 1), ("a", ("b)", None))]),
        ("{0: 1.0, (1, 2): x, size: (3, 4)}", {0: 1.0, (1, 2): "x", "size": (3, 4)}),
        ("{[1, 2]: x}", {(1, 2): "x"}),
        ("(a) or (b, c)", "(a) or (b, c)"),
        ("'(3, 3)'", "(3, 3)"),
        (".inf", float("inf")),
        ("{__array__: {values: [[1, 2]], dtype: float32}}", np.float32([[1, 2]])),
    ],
)
def test_a_file_and_the_command_line_read_a_value_as_python_does(text, value, tmp_path):
    (tmp_path / "mine.yaml").write_text(f"env: A-v1\nenv_args:\n  x: {text} # a comment\n")
    for arguments in (["mine.yaml"], ["env=A-v1", f"env_args.x={text}"]):
        assert repr(validate(plan(arguments)).env_args) == repr({"x": value})


def test_an_encoders_arguments_are_as_exact():
    config = validate(gather(None, {"env": "A-v1", "network": {"encoder": "a:B", "encoder_args": VALUES}}))
    assert repr(validate(UserConfig(config.plain())).network.encoder_args) == repr(VALUES)


def test_a_colour_on_the_command_line_is_no_comment():
    assert validate(plan(["env=A-v1", "env_args.x=#ff0000"])).env_args == {"x": "#ff0000"}


def test_a_config_of_version_1_keeps_its_texts(tmp_path):
    (tmp_path / "old.yaml").write_text("version: 1\nenv: A-v1\nenv_args:\n  a: None\n  b: (3, 3)\n")
    assert validate(plan(["old.yaml"])).env_args == {"a": "None", "b": "(3, 3)"}


def test_an_override_replaces_a_value_and_never_mixes_with_it():
    base = {"env": "A-v1", "env_args": {"size": (3, 3), "costs": {0: 1.0}}}
    assert validate(gather(base, {"env_args": {"size": {4}}})).env_args == {"size": {4}, "costs": {0: 1.0}}
    with pytest.raises(InputError, match="'costs' has keys that are not text, so give it whole"):
        gather(base, {"env_args.costs.0": 2.0})


def endless():
    (loop := []).append(loop)
    return loop


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (enum.IntEnum("Level", "EASY").EASY, "cannot hold a value of the type Level"),
        ([collections.defaultdict(int)], "the type defaultdict"),
        ({"f": len}, "the type builtin_function_or_method"),
        (np.array([None]), "an array of object"),
        (endless(), "at most 24 levels"),
        ({"__array__": {"values": [1], "dtype": "O"}}, "its __array__ is malformed"),
        ({"__array__": {"values": [""] * 99, "dtype": "<U999999"}}, "larger than 64 MiB"),
    ],
    ids=range(7),
)
def test_what_cannot_arrive_as_it_is_is_refused_by_its_key(value, message):
    with pytest.raises(InputError, match=rf"^env_args\.x is .*{re.escape(message)}"):
        validate(gather(None, {"env": "A-v1", "env_args": {"x": value}}))


def test_arguments_too_large_for_a_message_are_refused():
    with pytest.raises(InputError, match=r"^env_args is .* takes 4.0 MiB, and the limit is 3 MiB"):
        validate(gather(None, {"env": "A-v1", "env_args": dict.fromkeys("ab", "x" * (2 << 20))}))


def test_a_resume_tells_a_tuple_from_a_list_unless_the_run_was_stored_without_that():
    listed, exact = (
        Request(gather(None, {"env": "untidy_envs:Told", "env_args": {"x": x}, "run_dir": "run"}))
        for x in ([[3], {"0": 1}], [(3,), {0: 1}])
    )
    with pytest.raises(InputError, match=r"different experiment: env_args\.x was"):
        exact.resumed(listed.new_run, listed.spaces)
    stored = listed.new_run.model_copy(update={"version": 1})
    assert exact.resumed(stored, listed.spaces).env_args == {"x": [(3,), {0: 1}]}


TEXTS = "env=untidy_envs:MoreTexts"


def arrived(*arguments):
    return Request(plan(arguments)).new_run


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("country", "no", "no"),
        ("version", "1.10", "1.10"),
        ("zip", "0123", "0123"),
        ("zip", "123", "123"),
        ("scale", "1e3", 1000.0),
        ("country", "null", None),
        ("country", "!!bool no", False),
        ("size", "5", 5),
        ("noise", "false", False),
        ("noise", "1e-3", 0.001),
        ("width", "5", 5),
        ("history", "10", 10),
        ("count", "1e3", 1000),
    ],
)
def test_an_argument_is_read_as_its_default_or_annotation_says_and_is_stored_so(name, text, value):
    Path("mine.yaml").write_text(f"env_args:\n  {name}: {text}\n")
    Path("stored.yaml").write_text(yaml_text.dump(arrived(TEXTS, f"env_args.{name}={text}").plain()))
    for source in (f"env_args.{name}={text}", f"env_args={{{name}: {text}}}", "mine.yaml", "stored.yaml"):
        assert repr(arrived(TEXTS, source).env_args) == repr({name: value})


def test_values_from_python_and_from_stored_configs_are_not_read_again():
    values = {"country": False, "zip": 123, "scale": 5}
    run = Request(gather(None, {"env": "untidy_envs:MoreTexts", "env_args": values})).new_run
    Path("new.yaml").write_text(yaml_text.dump(run.plain()))
    Path("old.yaml").write_text("version: 1\nenv_args: {country: no, zip: 0123, scale: 5}\n")
    assert {repr(one.env_args) for one in (run, arrived("new.yaml"), arrived(TEXTS, "old.yaml"))} == {
        repr(values)
    }


def test_a_grid_tells_texts_apart_and_a_deployed_config_keeps_them():
    cells = plan([TEXTS, "env_args.version=1.1,1.10"]).cells
    assert len({cell.given.keys["run_dir"] for cell in cells}) == 2
    Path("run.yaml").write_text(yaml_text.dump(cells[1].given.keys))
    assert arrived("run.yaml").env_args == {"version": "1.10"}


def test_a_whole_number_that_becomes_a_float_keeps_its_runs_directory():
    given = gather(None, {"env": "untidy_envs:MoreTexts", "env_args.scale": 5})
    assert arrived(TEXTS, "env_args.scale=5").run_dir == Request(given).run_dir
