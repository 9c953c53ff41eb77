"""W8's environment. Imported in the peers' environment too."""

import time

import gymnasium

WAIT_SECONDS = 0.005


class WaitingCartPole(gymnasium.Wrapper):
    """Waits in each step, as the client of a remote simulator does."""

    def __init__(self) -> None:
        super().__init__(gymnasium.make("CartPole-v1"))

    def step(self, action: int) -> tuple:
        time.sleep(WAIT_SECONDS)
        return self.env.step(action)
