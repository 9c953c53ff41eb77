"""Groups the runs that differ only in seed, and names each group by the keys that set it apart."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from distrl.report.runs import StoredRun
from distrl.report.statistics import Estimate, estimate

Keys = dict[str, str]  # dotted key: its value as text

# These change neither what a run learns nor how fast.
_IGNORED_KEYS = {
    *("version", "seed", "run_dir", "listen", "keys", "insecure", "stall_seconds", "linger_seconds"),
    *("metrics_host", "metrics_port", "actor_metrics_port", "tensorboard", "checkpoint_seconds", "record"),
}
_DERIVED_KEYS = ("envs_per_actor",)  # follows from other keys, which make the better name
NOT_SET = "not set"


@dataclass(frozen=True)
class RunGroup:
    env: str
    name: str  # among the groups of its environment
    keys: Keys
    runs: list[StoredRun]  # by seed

    @property
    def statuses(self) -> Counter[str]:
        return Counter(run.status for run in self.runs)

    @property
    def averaged(self) -> list[StoredRun]:
        """The runs in the group's means: the finished ones, or all if none has finished."""
        return [run for run in self.runs if run.status == "finished"] or self.runs

    def final(self, metric: str) -> Estimate | None:
        values = [value for run in self.averaged if (value := run.final(metric)) is not None]
        return estimate(values) if values else None

    def only(self, run: StoredRun) -> "RunGroup":
        return replace(self, runs=[run])

    def time_shares(self, metric: str) -> dict[str, float]:
        """Each phase's share of the runs' time, with waiting last."""
        seconds = sum((Counter(run.history.seconds_by_phase(metric)) for run in self.runs), Counter[str]())
        phases = sorted(seconds, key=lambda phase: phase == "wait")
        return {phase: seconds[phase] / seconds.total() for phase in phases}


def group_seeds(runs: Sequence[StoredRun]) -> list[RunGroup]:
    """The groups are sorted by environment, and then by name."""
    members: dict[object, list[StoredRun]] = defaultdict(list)
    for run in sorted(runs, key=lambda run: _natural(str(run.config.get("seed")))):
        members[frozenset(_flat_keys(run.config).items()) or run.path].append(run)
    has_one_algorithm = len({str(run.config["algorithm"]) for run in runs if "algorithm" in run.config}) == 1
    by_env: dict[str, list[RunGroup]] = defaultdict(list)
    for alike in members.values():
        keys = _flat_keys(alike[0].config)
        env = keys.get("env", "unknown environment")
        by_env[env].append(RunGroup(env, keys.get("algorithm", alike[0].name), keys, alike))
    named = [group for groups in by_env.values() for group in _named(groups)]
    if has_one_algorithm:  # it need not lead every name
        named = [replace(one, name=one.name.removeprefix(f"{one.keys.get('algorithm')} ")) for one in named]
    return sorted(named, key=lambda group: (_natural(group.env), _natural(group.name)))


def differing_keys(groups: Sequence[RunGroup]) -> list[str]:
    """A section that a group lacks altogether, such as another algorithm's, is not a difference."""
    return [
        key
        for key in dict.fromkeys(key for group in groups for key in group.keys)
        if len({one.keys.get(key) for one in groups if key.partition(".")[0] in one.runs[0].config}) > 1
    ]


def _named(groups: list[RunGroup]) -> list[RunGroup]:
    """Splits them by one key after another, so that defaults which follow from a key stay out of the name."""
    named, unnamed = [], [groups]
    while unnamed:
        alike = unnamed.pop()
        keys = [key for key in _naming_order(alike) if len({one.keys.get(key) for one in alike}) > 1]
        if not keys:
            named += alike
            continue
        parts: dict[str | None, list[RunGroup]] = defaultdict(list)
        for group in alike:
            value = group.keys.get(key := keys[0])
            name = group.name if key in ("algorithm", "env") else f"{group.name} {key}={value or NOT_SET}"
            parts[value].append(replace(group, name=name))
        unnamed += parts.values()
    return named


def _naming_order(groups: Sequence[RunGroup]) -> list[str]:
    """The keys that a grid varied come first. Its cells' directories are named after them."""
    chosen = set(re.findall(r"([\w.]+)=", " ".join(group.runs[0].path.name for group in groups)))
    keys = dict.fromkeys(key for group in groups for key in group.keys)
    return sorted(keys, key=lambda key: (key != "algorithm", key not in chosen, key in _DERIVED_KEYS))


def _flat_keys(tree: Mapping[str, Any], prefix: str = "") -> Keys:
    keys: Keys = {}
    for key, value in tree.items():
        if f"{prefix}{key}" in _IGNORED_KEYS:
            continue
        if isinstance(value, dict) and value.keys() == {"start", "end"}:  # a schedule
            keys[f"{prefix}{key}"] = " → ".join(dict.fromkeys(_text(value[one]) for one in ("start", "end")))
        elif isinstance(value, dict):
            keys |= _flat_keys(value, f"{prefix}{key}.")
        else:
            keys[f"{prefix}{key}"] = _text(value)
    return keys


def _text(value: Any) -> str:
    """Text that looks like another kind of value is quoted."""
    if isinstance(value, str) and re.fullmatch(r"(?!(true|false|null)$)[^\W\d].*", value, re.DOTALL):
        return value
    return json.dumps(value, ensure_ascii=False, default=str, skipkeys=True)


def _natural(text: str) -> list[str | float]:
    """A sort key by which 4 comes before 10."""
    parts = re.split(r"([0-9]+(?:\.[0-9]+)?(?:e-?[0-9]+)?)", text)
    return [float(part) if index % 2 else part for index, part in enumerate(parts)]
