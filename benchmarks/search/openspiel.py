"""OpenSpiel's Python search, one leaf at a time. Its network runs in NumPy, the quickest way."""

import numpy as np
import pyspiel
from open_spiel.python.algorithms import mcts

from benchmarks.search.method import WORK, Timed, layers, report, seed_and_hidden


class NetworkEvaluator(mcts.Evaluator):
    """The search asks for a state's value at its first visit, and its prior at the second: one call does."""

    def __init__(self, seed: int, hidden: list[int]) -> None:
        self._layers, self.network = layers(seed, hidden), Timed(self._forward)
        self.known: dict[tuple[int, ...], np.ndarray] = {}

    def evaluate(self, state):
        value = float(np.tanh(self._output(state)[-1])) * (1 - 2 * state.current_player())
        return [value, -value]

    def prior(self, state):
        legal = state.legal_actions()
        odds = np.exp(self._output(state)[legal])
        return list(zip(legal, (odds / odds.sum()).tolist(), strict=True))

    def _output(self, state) -> np.ndarray:
        if (key := tuple(state.history())) not in self.known:
            self.known[key] = self.network(np.array(state.observation_tensor()[: WORK.inputs], np.float32))
        return self.known[key]

    def _forward(self, x: np.ndarray) -> np.ndarray:
        for weight, bias in self._layers[:-1]:
            x = np.maximum(x @ weight + bias, 0)
        return x @ self._layers[-1][0] + self._layers[-1][1]


def main(seed: int, hidden: list[int]) -> None:
    game, evaluator, rng = (
        pyspiel.load_game("connect_four"),
        NetworkEvaluator(seed, hidden),
        np.random.RandomState(seed),
    )
    bot = mcts.MCTSBot(
        *(game, 2.5, WORK.simulations, evaluator),  # its values span 2, so this is a weight of 1.25
        solve=False,
        random_state=rng,
        child_selection_fn=mcts.SearchNode.puct_value,
        dirichlet_noise=(0.25, 1.0),
    )

    def play() -> int:
        state = game.new_initial_state()
        while not state.is_terminal():
            evaluator.known.clear()
            children = bot.mcts_search(state).children
            visits = np.array([child.explore_count for child in children])
            state.apply_action(children[rng.choice(len(children), p=visits / visits.sum())].action)
        return state.move_number()

    report(play, evaluator.network)


if __name__ == "__main__":
    main(*seed_and_hidden())
