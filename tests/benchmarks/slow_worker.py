#!/usr/bin/env python3
"""Trains as convergence.py does, with one of the 4 workers five times as slow: synchronously, and
then asynchronously. It prints when each reached the synchronous run's final held-out loss, and
exits 1 if the asynchronous run needed over half the time.

The workers' speeds are simulated: paced-bert sleeps in each pass. The asynchronous run is planned
for --longer times as many steps, since stale steps are worth less. Runs that --results already has
are not repeated.

It needs root, and a build in $GRADSUM_BUILD or build/.
"""

import math
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.convergence import WORKERS, Result, parse_folders, prepare_corpora, train
from rigs.programs import put_on_path

SLOWNESS, TARGET, MEASURES = 5, 0.5, 10


def main() -> int:
    parser = parse_folders(__doc__)
    parser.add_argument("--pace", type=float, default=0.06, help="a fast worker's seconds a step")
    parser.add_argument("--longer", type=float, default=1.2)
    given = parser.parse_args()
    put_on_path()
    prepare_corpora(given.text, given.results)
    paces = " ".join(map(str, [given.pace] * (WORKERS - 1) + [given.pace * SLOWNESS]))

    def run(name: str, steps: int, is_asynchronous: int) -> Result:
        options = ("--steps", steps, "--held-out-every", max(given.steps // MEASURES, 1))
        variables = {"PACES": paces, "BYTEPS_ENABLE_ASYNC": is_asynchronous}
        name = f"{name} pace {given.pace} steps {steps}"
        return train(given.results, name, options, variables, "paced-bert")

    synchronous = run("synchronous", given.steps, 0)
    asynchronous = run("asynchronous", round(given.steps * given.longer), 1)
    print(f"| Mode | Reaches {synchronous.loss:.3f} at step | After | Final held-out loss |")
    print("|---|---|---|---|")
    times = []
    for name, result in ("Synchronous", synchronous), ("Asynchronous", asynchronous):
        reached = (point for point in result.curve if point[2] <= synchronous.loss)
        step, seconds, _ = next(reached, ("never", math.inf, 0))
        print(f"| {name} | {step} | {seconds:.0f} s | {result.loss:.3f} |")
        times.append(seconds)
    print(f"\nAsynchronous training takes {times[1] / times[0]:.2f} of the time.")
    return times[1] > TARGET * times[0]


if __name__ == "__main__":
    sys.exit(main())
