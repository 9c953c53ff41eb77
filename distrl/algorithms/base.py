"""What the algorithms have in common: the defaults of `AlgorithmProtocol`."""

from collections.abc import Mapping
from typing import Any, ClassVar

from distrl.core.interfaces import Task
from distrl.core.settings import Settings
from distrl.core.specs import Arrays
from distrl.core.views import View
from distrl.networks.settings import NetworkSettings


class BaseAlgorithm:
    """`core/interfaces.py` says what each member means. A user's algorithm subclasses `plugin.Algorithm`."""

    section: ClassVar[str]
    settings_type: ClassVar[type[Settings]]
    metrics: ClassVar[Mapping[str, str]]
    is_learner_bound: ClassVar[bool] = False
    searches: ClassVar[bool] = False
    critic_prefixes: ClassVar[tuple[str, ...]] = ()

    def __init__(self, settings: Any, task: Task) -> None:
        self._settings, self._task = settings, task

    @classmethod
    def critic_state(cls, state: Arrays) -> Arrays:
        return {name: one for name, one in state.items() if name.startswith(cls.critic_prefixes)}

    @staticmethod
    def views(settings: Any, network: NetworkSettings) -> dict[str, View]:
        return {}

    @staticmethod
    def batched_defaults(total_envs: int) -> dict[str, Any]:
        return {}

    @staticmethod
    def derived(settings: Any, total_envs: int) -> dict[str, Any]:
        return {}
