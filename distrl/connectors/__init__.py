"""Connectors turn an environment's observations into a policy's inputs, and its actions back.

`Connector`, `Pipeline` and `Column` are public. The built-in connectors are listed in `registry`.
"""

from distrl.connectors.connector import Connector
from distrl.connectors.pipeline import Pipeline
from distrl.core.specs import Column

__all__ = ["Column", "Connector", "Pipeline"]
