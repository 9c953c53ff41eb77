"""An ensemble of small networks that are trained together, and the folds' Q networks that are made of it."""

import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import numpy as np
import torch
from torch import Tensor, nn

from distrl.compute.device import computing_on
from distrl.compute.flat import FlatParameters
from distrl.compute.optimizer import AdamState, fused_adam_step
from distrl.compute.step import CompiledStep
from distrl.core.specs import Array
from distrl.ope.features import ActionFeatures, StateFeatures
from distrl.ope.problem import Problem, QValues, discount_sum

BATCH_SIZE = 256
LEARNING_RATE = 3e-3
_MAX_ACTIVATIONS = 1 << 18  # of a layer, in one forward pass
_MONITORED_STARTS, _FINAL_STARTS = 500, 5000  # first steps that a value is read at, during a fit and after it


def one_thread() -> AbstractContextManager[None]:
    """The networks are small: a second thread gains little, and on a busy machine it stalls the first."""
    return computing_on("cpu", 1)


def hidden_sizes(features: StateFeatures) -> tuple[int, int]:
    return (64, 64) if features.size <= 16 else (96, 96)


class _StackedMLP(nn.Module):
    """[member, row, sizes[0]] -> [member, row, sizes[-1]], which is zero at first."""

    def __init__(self, members: int, sizes: Sequence[int], rng: np.random.Generator) -> None:
        super().__init__()

        def uniform(shape: tuple[int, int], bound: float) -> Tensor:
            # All members start alike, so that they differ only by their data.
            return torch.tensor(rng.uniform(-bound, bound, shape), dtype=torch.float32).repeat(members, 1, 1)

        shapes = list(itertools.pairwise(sizes))
        bounds = [math.sqrt(3 / inputs) for inputs, _ in shapes[:-1]] + [0.0]
        self.weights = nn.ParameterList(map(uniform, shapes, bounds))
        self.biases = nn.ParameterList(
            uniform((1, width), bound / 2) for (_, width), bound in zip(shapes, bounds, strict=True)
        )

    def forward(self, x: Tensor, members: slice | None = None) -> Tensor:
        for index, layer in enumerate(zip(self.weights, self.biases, strict=True)):
            weight, bias = (tensor[members] for tensor in layer) if members else layer
            x = torch.bmm(x.relu_() if index else x, weight).add_(bias)
        return x


class Ensemble:
    """Networks of one shape, trained in one compiled step. `loss(outputs, *labels)` returns [member, row]."""

    def __init__(
        self, members: int, sizes: Sequence[int], loss: Callable[..., Tensor], rng: np.random.Generator
    ) -> None:
        self._mlp, self._rng = _StackedMLP(members, sizes, rng), rng
        parameters = FlatParameters(self._mlp)
        self._vector, self._adam = parameters.vector, AdamState.zeros_like(parameters.vector)

        def gradient(vector: Tensor, inputs: Tensor, *labels: Tensor) -> Tensor:
            def total() -> tuple[Tensor, Tensor]:
                losses = loss(self._mlp(inputs), *labels).mean(1)
                return losses.sum(), losses

            return parameters.gradient(vector, total)[0]

        self._gradient = CompiledStep(gradient, [self._vector], "traced")

    @torch.no_grad()
    def __call__(self, inputs: Array, members: slice = slice(None)) -> Array:
        """[member, row, input] -> [member, row, output]"""
        outputs: Array = self._mlp(torch.from_numpy(inputs), members).numpy()
        return outputs

    def train(self, arrays: Sequence[Array], batch_size: int, learning_rate: float) -> None:
        """One shuffled pass over the inputs and labels [member, row, ...], whose rows fill whole batches."""
        members, rows = arrays[0].shape[:2]
        order = self._rng.permutation(rows).reshape(-1, 1, batch_size) + rows * np.arange(members)[:, None]
        shuffled = (array.reshape(members * rows, *array.shape[2:]).take(order, 0) for array in arrays)
        for minibatch in zip(*map(torch.from_numpy, shuffled), strict=True):
            fused_adam_step(self._vector, self._gradient(*minibatch), self._adam, learning_rate)


def _squared_error(outputs: Tensor, label: Tensor, head: Tensor | None = None) -> Tensor:
    q = outputs[..., 0] if head is None else outputs[..., 0] + outputs.gather(2, head[..., None])[..., 0]
    return (q - label).square()


class QNetworks:
    """A Q network for each fold. `rows` are the indices of logged steps, [fold, row].

    If an action is one discrete choice, each has its own output, which is added to one that all share. An
    action that the logs lack is then worth about as much as the others. Any other action is an input. Under
    a time limit, so is the share of the discounted horizon that is left.
    """

    def __init__(self, problem: Problem, hidden: Sequence[int] = ()) -> None:
        self._problem, target = problem, problem.target
        self._time_left: Array | None = None
        if limit := problem.time_limit:
            left = discount_sum(problem.gamma, limit - problem.episodes.time) / problem.horizon
            self._time_left = (2 * left - 1).astype(np.float32)[:, None]
        inputs, hidden = problem.features.size + bool(limit), hidden or hidden_sizes(problem.features)
        if target.probs is None:
            assert target.draws is not None
            encode = ActionFeatures(target.action_values, target.taken)
            self.taken_features, self.drawn_features = encode(target.taken), encode(target.draws)
            sizes = (inputs + encode.size, *hidden, 1)
        else:
            sizes = (inputs, *hidden, 1 + target.probs.shape[1])
        self._ensemble = Ensemble(problem.folds, sizes, _squared_error, problem.rng)
        self._max_rows = max(_MAX_ACTIVATIONS // max(sizes), 1)
        self._mean = float(problem.returns.mean())
        self.scale = float(problem.returns.std() or np.abs(problem.episodes.reward).max() or 1)

    def predict(
        self, rows: Array, draws: slice = slice(None), folds: slice = slice(None)
    ) -> tuple[Array, Array]:
        """[fold, row] Q of the logged action, and V: the mean of Q over the target's actions."""
        target, state = self._problem.target, self._state(rows)
        if target.probs is None:
            actions = [self.taken_features[rows], *np.moveaxis(self.drawn_features[:, draws][rows], 2, 0)]
            q, *drawn = (self._ensemble(np.concatenate([*state, a], -1), folds)[..., 0] for a in actions)
            v = np.mean(drawn, 0)
        else:
            outputs = self._ensemble(np.concatenate(state, -1), folds)
            all_q = outputs[..., :1] + outputs[..., 1:]
            q = np.take_along_axis(all_q, target.taken_index[rows][..., None], -1)[..., 0]
            v = np.einsum("frc,frc->fr", all_q, target.probs[rows])
        return q.astype(float) * self.scale + self._mean, v.astype(float) * self.scale + self._mean

    def train(self, rows: Array, labels: Array, batch_size: int, learning_rate: float) -> None:
        """One pass of least squares, which moves Q of the logged actions towards `labels` [fold, row]."""
        target, state = self._problem.target, self._state(rows)
        scaled = ((labels - self._mean) / self.scale).astype(np.float32)
        if target.probs is None:
            arrays = [np.concatenate([*state, self.taken_features[rows]], -1), scaled]
        else:
            arrays = [np.concatenate(state, -1), scaled, target.taken_index[rows] + 1]
        self._ensemble.train(arrays, batch_size, learning_rate)

    def start_values(self, max_episodes: int = _MONITORED_STARTS) -> Array:
        """[fold] each network's mean V of the first steps."""
        starts = self._problem.episodes.starts[:: self._problem.episodes.count // max_episodes + 1]
        return np.array([self._predict_with(fold, starts)[1].mean() for fold in range(self._problem.folds)])

    def cross_predict(self, has_converged: bool, kind: str) -> QValues:
        q, v = np.empty((2, self._problem.episodes.steps))
        for fold in range(self._problem.folds):
            rows = np.flatnonzero(self._problem.fold == fold)
            q[rows], v[rows] = self._predict_with(fold, rows)
        return QValues(q, v, self.start_values(_FINAL_STARTS), has_converged, kind)

    def _predict_with(self, fold: int, rows: Array) -> tuple[Array, Array]:
        """`predict` by one network, for any number of `rows` [row]."""
        parts = np.array_split(rows, len(rows) // self._max_rows + 1)
        q, v = np.concatenate([self.predict(part[None], folds=slice(fold, fold + 1)) for part in parts], -1)
        return q[0], v[0]

    def _state(self, rows: Array) -> list[Array]:
        return self._problem.features(rows) + ([] if self._time_left is None else [self._time_left[rows]])
