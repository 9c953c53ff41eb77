"""`make scores`: trains each study's cases, and writes their figures and plot into docs/.

The runs stay in --runs, so the same command goes on where it stopped. Delete them to measure anew.
"""

import argparse
import re
import sys
from pathlib import Path

from benchmarks.scores import page, results
from benchmarks.scores.catalog import STUDIES
from benchmarks.scores.trial import trial


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="*", default=list(STUDIES), help=f"any of {', '.join(STUDIES)}")
    parser.add_argument("--only", default="", help="the cases whose label holds this text")
    parser.add_argument("--runs", type=Path, default=Path("runs/scores"))
    arguments = parser.parse_args()
    if unknown := set(arguments.studies) - set(STUDIES):
        parser.error(f"unknown studies {sorted(unknown)}; choose from {list(STUDIES)}")
    for study in arguments.studies:
        for case in (case for case in STUDIES[study] if arguments.only in case.label):
            print(f"{study}: {case.label}", file=sys.stderr, flush=True)
            for seed in case.seed_range:
                run_dir = arguments.runs / re.sub(r"[^\w.-]+", "_", case.arguments) / f"seed-{seed}"
                outcome = trial(case.arguments.split(), seed, run_dir, case.episodes, case.judge)
                results.note(case.arguments, seed, outcome, arguments.runs / "results.lock")
    page.write(results.read())


if __name__ == "__main__":
    main()
