"""Minari datasets on this machine."""

from distrl.offline.datasets.minari.location import is_minari
from distrl.offline.datasets.minari.reader import read_minari

__all__ = ["is_minari", "read_minari"]
