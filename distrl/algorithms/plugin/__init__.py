"""The public names for an algorithm outside the package. See docs/how-to/new-algorithm.md."""

from distrl.algorithms.plugin.bases import Acting, Algorithm, Learning, Network
from distrl.algorithms.ppo.advantages import advantages
from distrl.core.errors import InputError
from distrl.core.interfaces import Demand, Retraced
from distrl.core.settings import Count, Fraction, NonNegative, Positive, Schedule, Settings
from distrl.core.specs import Column
from distrl.exploration.distributions import Choices

__all__ = [
    "Acting",
    "Algorithm",
    "Choices",
    "Column",
    "Count",
    "Demand",
    "Fraction",
    "InputError",
    "Learning",
    "Network",
    "NonNegative",
    "Positive",
    "Retraced",
    "Schedule",
    "Settings",
    "advantages",
]
