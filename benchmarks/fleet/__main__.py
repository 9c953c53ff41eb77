"""python -m benchmarks.fleet [--runs N] [--seconds S] [ingest|tcp|broadcast|small|keys|merged ...]"""

import argparse
import tempfile
from statistics import median

from benchmarks.fleet.trial import SIDES, trial
from benchmarks.fleet.works import WORKS, Work
from distrl.transport.keys import generate


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2.0)
    options = parser.parse_args()
    if not (works := [work for work in WORKS if work.name in options.names or not options.names]):
        parser.error("no work has that name")
    results: dict[tuple[Work, str], list[tuple[float, float]]] = {}
    with tempfile.TemporaryDirectory() as keys:
        generate(keys)
        for _ in range(options.runs):
            for work in works:
                for side in SIDES:
                    results.setdefault((work, side), []).append(trial(side, work, keys, options.seconds))
    _print_row("Work", "Connections", "Batch", "A second", "Range", "Of bare", "Of the rate at 4", "CPU ms")
    print("|---" * 8 + "|")
    for work in works:
        (rates, cpu), (bare, _) = (zip(*results[work, side], strict=True) for side in SIDES)
        rate, few = median(rates), results[work._replace(connections=4, batch=4), "distrl"]
        _print_row(
            *(work.title, f"{work.connections:,}", str(work.batch)),
            *(f"{rate:,.0f}", f"{min(rates):,.0f} to {max(rates):,.0f}", f"{rate / median(bare):.0%}"),
            *(f"{rate / median(one for one, _ in few):.0%}", f"{median(cpu) * 1000:.2f}"),
        )


def _print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
