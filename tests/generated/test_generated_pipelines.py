"""Where `check` is silent on a random pipeline, its numbers equal one GROUP BY over all rows, whatever is done to it.

GENERATE_SEED=3,8 runs those seeds, and GENERATE_MINUTES=30 runs fresh ones for that long. Add `-s` to see the counts.
The times of a pipeline with a TTL are counted back from the present, so its seed may act otherwise on another day.
"""

import itertools
import os
import random
import tempfile
import time
import traceback
from collections import Counter, defaultdict
from pathlib import Path

import pytest
from support import write_project

import rollhouse
from generated.case import Case
from generated.oracle import WrongError, difference

SEEDS = range(12)


def fresh_seeds(minutes):
    end = time.monotonic() + 60 * minutes
    return itertools.takewhile(lambda _: time.monotonic() < end, itertools.count(random.randrange(10**8)))


def run_seed(seed, counts):
    """Gives the promise that was broken and how to see it again, or None."""
    with tempfile.TemporaryDirectory(prefix="generated-") as folder:
        case = Case(seed, Path(folder), counts)
        try:
            case.run()
        except WrongError as error:
            promise, details = error.args
        except Exception as error:
            promise, details = f"{type(error).__name__} is raised", traceback.format_exc(-6)
        else:
            return None
    return promise, "\n".join([f"=== GENERATE_SEED={seed}", *case.log, f"=== seed {seed}: {promise}", str(details)])


def summary(counts, failed):
    silent, answers = counts["pipelines on which check is silent"], sum(n for k, n in counts.items() if "answers" in k)
    return "\n".join(
        [
            *(f"{number:8} {name}" for name, number in sorted(counts.items())),
            f"check is silent on {silent / counts['pipelines']:.0%} of the pipelines",
            f"rollups give {counts['answers from rollups'] / max(1, answers):.0%} of the answers",
            *(f"{promise}: GENERATE_SEED={','.join(map(str, seeds))}" for promise, seeds in failed.items()),
        ]
    )


@pytest.mark.timeout(420 + 60 * float(os.environ.get("GENERATE_MINUTES", 0)))
@pytest.mark.slow
def test_generated_pipelines_agree_with_one_group_by(tmp_path):
    with rollhouse.open(write_project(tmp_path, "")) as house:
        house.sql("SELECT 1")  # The first warehouse fixes the process's time zone, which has to be UTC for other tests.
    given, minutes = os.environ.get("GENERATE_SEED"), os.environ.get("GENERATE_MINUTES")
    counts, failed = Counter(), defaultdict(list)
    for seed in map(int, given.split(",")) if given else fresh_seeds(float(minutes)) if minutes else SEEDS:
        if failure := run_seed(seed, counts):
            failed[failure[0]].append(seed)
            print(failure[1], flush=True)
    print(summary(counts, failed))
    if failed:
        pytest.fail(summary(counts, failed), pytrace=False)
    if not given:
        assert counts["pipelines on which check is silent"] >= counts["pipelines"] * 0.4
        assert counts["answers from rollups"] >= counts["answers from raw rows"] / 5
        assert all(counts[name] for name in ("edits applied", "stale rollups", "repairs", "rollup keys compared"))


@pytest.mark.parametrize(
    "got", [[("a", 1)], [("a", 1), ("b", 3)], [("a", 1), ("b", None)], [("a", 1), ("b", 2), ("b", 2)]]
)
def test_the_oracle_sees_a_missing_a_wrong_and_a_repeated_row(got):
    expected = [("a", 1), ("b", 2)]
    assert difference(got, expected, 1)
    assert not difference(expected[::-1], expected, 1)
