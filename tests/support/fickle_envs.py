"""Environments that misbehave when a file tells them to."""

import ctypes
import os
import time
from pathlib import Path

import gymnasium as gym


class Fickle(gym.Wrapper):
    """The first process to see a file named for a fault takes it away, and suffers that fault."""

    def __init__(self, of="CartPole-v1"):
        super().__init__(gym.make(of))

    def step(self, action):
        if _claimed("crash"):
            os._exit(7)
        if _claimed("hang"):
            time.sleep(1e6)
        if _claimed("hang_natively"):
            ctypes.PyDLL(None).pause()  # keeps the GIL
        return super().step(action)


def _claimed(name):
    try:
        Path(name).unlink()
    except FileNotFoundError:
        return False
    return True
