"""Finds environments by name and steps them in batches. Importing this registers the built-in ones.

`source` turns a config's `env` into environments, and `batch` steps many as one. To add

- an environment that ships with distrl, write it as `packing` does and register it below;
- a library of simulators with its own prefix, like `envpool:`, add it to `SIMULATORS` in `simulators`, and
  its package to the extras in pyproject.toml and `distrl.core.imports`;
- a two-player game, subclass `Game` in `games` and register it below;
- a kind of batched simulator, recognise and adapt it in `batched`;
- another stepping interface, as `agents` and `groups` do for PettingZoo, accept it in `EnvSource.single` and
  `spaces.describe_env`, subclass `batch.EnvBatch`, and choose that class in
  `distrl.actor.batches.open_batches`.
"""

import gymnasium

gymnasium.register("distrl/BinPacking-v0", entry_point="distrl.envs.packing:BinPacking")
gymnasium.register("distrl/ConnectFour-v0", entry_point="distrl.envs.games.lines:ConnectFour")
gymnasium.register("distrl/OpenSpiel-v0", entry_point="distrl.envs.games.openspiel:OpenSpiel")
gymnasium.register("distrl/TicTacToe-v0", entry_point="distrl.envs.games.lines:TicTacToe")
