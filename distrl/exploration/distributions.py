"""The action distributions of acting policies, in NumPy. Each implements `Distribution`."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from distrl.core.specs import Array

_LOG_SQRT_TAU = 0.5 * math.log(math.tau)
_FAR = 30.0  # standard deviations, a little before erfc underflows
_ALMOST_ONE = 1 - 1e-6


def log_tail(z: Array) -> Array:
    """log P(Z > z) for a standard normal Z."""
    near = np.fromiter(map(math.erfc, np.minimum(z, _FAR) / math.sqrt(2)), float)
    far = np.maximum(z, _FAR)
    tail: Array = np.where(z < _FAR, np.log(near / 2), -far * far / 2 - np.log(far) - _LOG_SQRT_TAU)
    return tail


class Choices:
    """A categorical distribution over each of several independent discrete branches.

    Args:
        logits: `[row, choice]`, with the choices of all branches side by side.
        mask: `[row, choice]`, true where a choice is legal, or None if all are.
        branches: The number of choices in each branch, as in `task.actions.branches`.
    """

    def __init__(self, logits: Array, mask: Array | None, branches: Sequence[int]) -> None:
        legal = logits.astype(float) if mask is None else np.where(mask, logits.astype(float), -np.inf)
        self._branches = [
            one - np.logaddexp.reduce(one, axis=1, keepdims=True)
            for one in np.split(legal, np.cumsum(branches)[:-1], 1)
        ]

    @property
    def shares(self) -> Array:
        """The probabilities `[row, choice]` of the first branch."""
        shares: Array = np.exp(self._branches[0])
        return shares

    def marginals(self) -> tuple[Array, ...]:
        """Returns the probabilities `[row, choice]` of each branch."""
        return tuple(map(np.exp, self._branches))

    def log_prob(self, action: Array, sides: Array) -> Array:
        """Returns the log-probability `[row]` of each action.

        Args:
            action: `[row, branch]`, the index of each branch's choice.
            sides: Ignored. Continuous distributions use it for clipped values.
        """
        rows, chosen = np.arange(len(action)), action.astype(np.int64).T
        total: Array = np.sum([one[rows, at] for one, at in zip(self._branches, chosen, strict=True)], 0)
        return total

    def draw(self, rng: np.random.Generator) -> Array:
        """Samples an action `[row, branch]` with the generator `rng`."""
        return np.stack([(one + rng.gumbel(size=one.shape)).argmax(1) for one in self._branches], 1)

    def best(self) -> Array:
        """Returns the most likely legal action `[row, branch]`."""
        return np.stack([one.argmax(1) for one in self._branches], 1)


class JointChoices(Choices):
    """One logit for each combination of the branches' choices."""

    def __init__(self, logits: Array, mask: Array, branches: Sequence[int]) -> None:
        super().__init__(logits, mask, [math.prod(branches)])
        self._shape = tuple(branches)

    def marginals(self) -> tuple[Array, ...]:
        joint = self.shares.reshape(-1, *self._shape)
        axes = range(1, joint.ndim)
        return tuple(joint.sum(tuple(other for other in axes if other != axis)) for axis in axes)

    def log_prob(self, action: Array, sides: Array) -> Array:
        joint = np.ravel_multi_index(tuple(action.astype(np.int64).T), self._shape)
        return super().log_prob(np.reshape(joint, (-1, 1)), sides)

    def draw(self, rng: np.random.Generator) -> Array:
        return np.stack(np.unravel_index(super().draw(rng)[:, 0], self._shape), 1)

    def best(self) -> Array:
        return np.stack(np.unravel_index(super().best()[:, 0], self._shape), 1)


class Continuous:
    """Independent continuous values: a normal draw, its tanh, or a uniform draw from [-1, 1]."""

    def __init__(
        self, mean: Array, std: Array | float, form: Literal["normal", "tanh", "uniform"], noise_free: Array
    ) -> None:
        self._mean, self._std = mean.astype(float), np.broadcast_to(std, mean.shape).astype(float)
        self._form, self._noise_free = form, noise_free

    @property
    def shares(self) -> Array:
        raise TypeError("continuous values are not one choice")

    def log_prob(self, action: Array, sides: Array) -> Array | None:
        each: Array
        if self._form == "uniform":
            each = np.where((np.abs(action) < 1) & (sides == 0), -math.log(2), -np.inf)
        elif not self._std.all():
            return None
        elif self._form == "tanh":
            inside = action.clip(-_ALMOST_ONE, _ALMOST_ONE)
            each = self._normal(np.arctanh(inside), sides) - np.log1p(-inside * inside) * (sides == 0)
            each[(np.abs(action) > 1) & (sides == 0)] = -np.inf
        else:
            each = self._normal(action, sides)
        total: Array = each.sum(1)
        return total

    def draw(self, rng: np.random.Generator) -> Array:
        if self._form == "uniform":
            return np.asarray(rng.uniform(-1, 1, self._mean.shape))
        drawn: Array = self._mean + self._std * rng.standard_normal(self._mean.shape)
        return np.tanh(drawn) if self._form == "tanh" else drawn

    def best(self) -> Array:
        return self._noise_free

    def _normal(self, value: Array, sides: Array) -> Array:
        z, clipped = (value - self._mean) / self._std, sides != 0
        each: Array = -z * z / 2 - np.log(self._std) - _LOG_SQRT_TAU
        each[clipped] = log_tail((z * sides)[clipped])
        return each


class Hybrid:
    """Discrete and continuous parts together. The first `split` values of an action are the discrete ones."""

    def __init__(self, choices: Choices, values: Continuous, split: int) -> None:
        self._choices, self._values, self._split = choices, values, split

    @property
    def shares(self) -> Array:
        return self._values.shares

    def log_prob(self, action: Array, sides: Array) -> Array | None:
        chosen, values = np.hsplit(action, [self._split])
        density = self._values.log_prob(values, sides)
        return None if density is None else density + self._choices.log_prob(chosen, sides)

    def draw(self, rng: np.random.Generator) -> Array:
        return np.hstack([self._choices.draw(rng), self._values.draw(rng)])

    def best(self) -> Array:
        return np.hstack([self._choices.best(), self._values.best()])
