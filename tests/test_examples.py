import json
import shutil
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"

# Random legal moves deliver under one berry, and without its speeds CartPole falls within about 50 steps.
LEAST_RETURN = {"forage.yaml": 3, "sensors.yaml": 300, "attention.yaml": 300, "a2c.yaml": 200}
LEAST_RETURN["tensor_cartpole.yaml"] = 400
EPISODES = {"forage.yaml": 20}  # its episodes are short, and differ more


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(path.name for path in EXAMPLES.glob("*.yaml")))
def test_an_example_learns_with_the_command_on_its_first_line(name, commands):
    shutil.copytree(EXAMPLES, "examples")
    command = Path("examples", name).read_text().splitlines()[0].removeprefix("# distrl ")
    commands.run(*command.split(), "run_dir=run", "deterministic=true")
    played = json.loads(commands.run("eval", "run", "--json", "--episodes", EPISODES.get(name, 5)).out)
    assert played["mean_return"] > LEAST_RETURN[name]
