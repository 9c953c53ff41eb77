import subprocess
import sys

from builders import model_and_collector

from distrl.checkpoint.directory import RunDirectory


def test_the_network_alone_acts_without_numba(tmp_path):
    model, _ = model_and_collector("algorithm=alphazero", "env=CartPole-v1", "envs_per_actor=1", mode="eager")
    RunDirectory(tmp_path).save(model.snapshot())
    code = (
        "import sys; sys.modules['numba'] = None; import distrl;"
        "print(distrl.load_policy(sys.argv[1]).act([0.0, 0.0, 0.0, 0.0]))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True).strip() in ("0", "1")
