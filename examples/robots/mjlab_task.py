"""Any task of mjlab, which simulates with MuJoCo Warp on a GPU or a CPU. It needs `pip install mjlab`."""

from mjlab.envs import ManagerBasedRlEnv
from mjlab.tasks.registry import load_env_cfg


def make(num_envs, device, task="Mjlab-Cartpole-Balance", seconds=None, render_mode=None):
    cfg = load_env_cfg(task)
    cfg.scene.num_envs = num_envs
    cfg.episode_length_s = seconds or cfg.episode_length_s
    return ManagerBasedRlEnv(cfg, device, render_mode=render_mode)
