"""False alarms and planted errors caught: the judge beside two rules in common use.

The judge's multiples are set from the even seeds (--tune) and reported on the odd ones.
"""

import argparse
import multiprocessing
import random
from dataclasses import replace
from functools import partial
from itertools import product
from unittest.mock import patch

import torch
from calibration_cases import DTYPES, problem
from rich.console import Console
from rich.table import Table

from parcheck.judge import limits
from parcheck.oracle import Oracle
from parcheck.oracle.reference import Reference, baselines

ERRORS = (1e-5, 1e-4, 1e-3, 1e-2, 2e-2, 5e-2, 0.1, 0.3, 1.0)
TARGETS = dict(zip(DTYPES, (1e-4, 1e-2, 5e-2), strict=True))
LARGE = 1000  # elements
RULES = ("parcheck", "assert_close", "2x worst error")
MULTIPLES = ("MULTIPLE", "JITTERED_MULTIPLE", "LOCAL_CAP")
CANDIDATES = list(product((3, 4), (2, 2.5, 3), (4, 8)))


def results(run):
    return {"output": run.outputs} | {
        f"gradient {at[0]}": g for at, g in run.input_gradients.items()
    }


def run_all(case):
    """The parallel results, the oracle's in the same dtype, and the baselines."""
    oracle = Oracle(case.oracle)
    first = oracle.rounded(case.inputs, {})
    upstream = {(): torch.randn(first.outputs.shape).to(first.outputs)}
    sample = results(first.backward(upstream))
    truth = results(oracle.exact(case.inputs, {}).backward(upstream))
    actual = results(Oracle(case.parallel).rounded(case.inputs, {}).backward(upstream))

    def jittered(seed, is_exact):
        start = oracle.exact if is_exact else oracle.rounded
        return results(start(case.inputs, {}, jitter_seed=seed).backward(upstream))

    return actual, sample, Reference(baselines(truth, sample, jittered, case.world, None), ())


def judged(references, name, actual):
    baseline = references.baselines[name]
    measure = baseline.measure(actual)
    if baseline.in_doubt(measure):
        baseline.resample()
        measure = baseline.measure(actual)
    return measure


def verdicts(references, name, actual, sample):
    """Whether each rule passes it."""
    truth = references.baselines[name].truth
    try:
        torch.testing.assert_close(actual, sample)
        close = True
    except AssertionError:
        close = False
    twice = bool((actual - truth).abs().max() <= 2 * (sample - truth).abs().max())
    return judged(references, name, actual).passes, close, twice


def planted(actual, truth, error, in_one_row, rng):
    """A random error of that RMS, relative to the tensor or, if it is larger, to the row."""
    rows = actual.double().reshape(-1, actual.size(-1) if actual.dim() > 1 else 1).clone()
    size, where = truth.square().mean().sqrt(), slice(None)
    if in_one_row:
        where = rng.randrange(len(rows))
        size = max(size, rows[where].square().mean().sqrt())
    draws = torch.randn(rows[where].shape).to(rows)
    rows[where] += error * size * draws / draws.square().mean().sqrt()
    return rows.view(actual.shape).to(actual.dtype)


def measure_one(seed, device, tune):
    torch.set_num_threads(1)
    case, rng = problem(seed, device), random.Random(seed)
    actual, sample, references = run_all(case)
    baselines = references.baselines
    if not all(tensor.isfinite().all() for tensor in [*actual.values(), *sample.values()]):
        return None  # float16 overflowed: that is no correct run
    passed = [verdicts(references, name, actual[name], sample[name]) for name in actual]
    row = {
        "case": f"seed {seed}: {case.kernel}, world {case.world}, scale {case.scale}",
        "is_hard": case.world > 8 or case.scale > 1,
        "dtype": case.dtype,
        "alarms": [not all(rule) for rule in zip(*passed, strict=True)],
        "used": max(baselines[name].measure(actual[name]).used for name in actual),
        "weak": any(baseline.detects >= 1 for baseline in baselines.values()),
        "caught": {},
    }
    # A truth that is zero has no relative error.
    large = [n for n, s in baselines.items() if s.truth.numel() >= LARGE and s.detects > 0]
    wrong = {}
    if large:
        name = rng.choice(large)
        for key in [(error, in_one_row) for error in ERRORS for in_one_row in (False, True)]:
            wrong[key] = planted(actual[name], baselines[name].truth, *key, rng)
            row["caught"][key] = [
                not ok for ok in verdicts(references, name, wrong[key], sample[name])
            ]
    if tune:
        next(iter(baselines.values())).resample()
        at_target = [t for (error, _), t in wrong.items() if error == TARGETS[case.dtype]]
        row["tuning"] = {}
        for candidate in CANDIDATES:
            with patch.multiple(limits, **dict(zip(MULTIPLES, candidate, strict=True))):
                fresh = {n: replace(baseline) for n, baseline in baselines.items()}
                used = max(fresh[n].measure(actual[n]).used for n in actual)
                missed = sum(fresh[name].accepts(tensor) for tensor in at_target)
            row["tuning"][candidate] = used, missed, len(at_target)
    return row


def tuning_table(rows):
    table = Table(*MULTIPLES, "false alarms", "worst share of limit", "missed at target")
    for candidate in CANDIDATES:
        used, missed, tried = zip(*(row["tuning"][candidate] for row in rows), strict=True)
        alarms = sum(share > 1 for share in used)
        table.add_row(
            *map(str, (*candidate, alarms, f"{max(used):.2f}", f"{sum(missed)}/{sum(tried)}"))
        )
    return table


def alarm_table(rows):
    table = Table("false alarms", "correct checks", *RULES, "weak")
    for dtype in DTYPES:
        own = [row for row in rows if row["dtype"] == dtype]
        counts = [sum(row["alarms"][at] for row in own) for at in range(len(RULES))]
        table.add_row(str(dtype), *map(str, (len(own), *counts, sum(row["weak"] for row in own))))
    return table


def caught_table(rows):
    table = Table("% caught", "", "", *(f"{100 * error:g}%" for error in ERRORS), padding=0)
    for dtype in DTYPES:
        own = [row["caught"] for row in rows if row["dtype"] == dtype and row["caught"]]
        for in_one_row in (False, True):
            for at, rule in enumerate(RULES):
                hits = [sum(each[error, in_one_row][at] for each in own) for error in ERRORS]
                shares = [f"{1000 * n // max(1, len(own)) / 10:g}" for n in hits]
                table.add_row(
                    f"{str(dtype)[6:]} ({len(own)})",
                    "one row" if in_one_row else "spread",
                    rule,
                    *shares,
                )
        table.add_section()
    return table


def missed_table(rows):
    """At the target error, apart for the cases whose own rounding is near it."""
    table = Table("missed", "of cases", "spread", "one row")
    for dtype, target in TARGETS.items():
        for is_hard in (False, True):
            own = [
                row["caught"]
                for row in rows
                if row["dtype"] == dtype and row["caught"] and row["is_hard"] == is_hard
            ]
            missed = [sum(not each[target, one][0] for each in own) for one in (False, True)]
            cases = "world 64 or input scale 3" if is_hard else "the rest"
            table.add_row(f"{target:.2%} in {dtype}", f"{len(own)}, {cases}", *map(str, missed))
    return table


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checks", type=int, default=1000)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument(
        "--tune", action="store_true", help="try other multiples, on the even seeds"
    )
    args = parser.parse_args()
    seeds = range(0 if args.tune else 1, 2 * args.checks, 2)
    with multiprocessing.get_context("spawn").Pool(args.jobs) as pool:
        rows = pool.map(partial(measure_one, device=args.device, tune=args.tune), seeds, 20)
    rows = [row for row in rows if row is not None]
    console = Console(width=120)
    console.print(f"{len(rows)} correct checks on {args.device}, torch {torch.__version__}")
    console.print(
        *([tuning_table(rows)] if args.tune else []), alarm_table(rows), caught_table(rows)
    )
    for row in sorted(rows, key=lambda row: -row["used"])[:10]:
        console.print(f"{row['used']:.0%} of its limit: {row['case']}, {row['dtype']}")
    console.print(missed_table(rows))


if __name__ == "__main__":
    main()
