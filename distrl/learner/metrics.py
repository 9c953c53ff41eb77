"""An update's metrics, which stay on their device until one of them is asked for."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, SupportsFloat


class Metrics(Mapping[str, float]):
    def __init__(self, values: Mapping[str, SupportsFloat]) -> None:
        self._values: dict[str, Any] = dict(values)
        self._on_device = [name for name, value in values.items() if not getattr(value, "is_cpu", True)]

    def __getitem__(self, name: str) -> float:
        if name in self._on_device:
            read_together([self])
        return float(self._values[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __contains__(self, name: object) -> bool:
        return name in self._values


def read_together(updates: Sequence[Metrics]) -> None:
    """With one copy from the device."""
    if not (unread := [(metrics._values, name) for metrics in updates for name in metrics._on_device]):
        return
    import torch  # a learner starts its actors before this slow import

    numbers = torch.stack([values[name].float() for values, name in unread]).cpu().tolist()
    for (values, name), number in zip(unread, numbers, strict=True):
        values[name] = number
    for metrics in updates:
        metrics._on_device = []
