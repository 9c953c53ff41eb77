"""Minari datasets on this machine."""

from distrl.datasets.minari.location import is_minari
from distrl.datasets.minari.reader import read_minari

__all__ = ["is_minari", "read_minari"]
