"""False alarms and planted errors caught: the judge beside two rules in common use.

Each result goes through a check's own `reference` and `compare` stages. The judge's constants are
chosen on the even seeds (--tune, with --set to try others), and figures come from the odd ones.
"""

import argparse
import multiprocessing
import random
from dataclasses import replace
from functools import partial

import torch
from calibration_cases import DTYPES, problem
from rich.console import Console
from rich.table import Table

from parcheck.core.observation import Inputs, Observation
from parcheck.judge import limits
from parcheck.judge.case import Sharded, Subject
from parcheck.layouts import Grid, Placement
from parcheck.layouts.shards import Partials
from parcheck.oracle import Oracle
from parcheck.oracle.reference import OracleReference
from parcheck.verify.compare import compare
from parcheck.verify.overrides import Overrides

ERRORS = (1e-5, 1e-4, 1e-3, 1e-2, 2e-2, 5e-2, 0.1, 0.3, 1.0)
LARGE = 1000  # elements: errors are planted in results of this size and more
RULES = ("parcheck", "assert_close", "2x worst error")
ASSERT_CLOSE_RTOL, ASSERT_CLOSE_ATOL = dict(zip(DTYPES, (1.3e-6, 1e-3, 1.6e-2), strict=True)), 1e-5
OUTPUT = Subject("output", "output")


class Check:
    """One problem's parallel results, observed as if one rank held each of them whole."""

    def __init__(self, case):
        self.case, inputs, oracle = case, Inputs(case.inputs, {}, {}), Oracle(case.oracle)
        first = oracle.rounded(case.inputs, {})
        upstream = torch.randn(first.outputs.shape).to(first.outputs)

        def results(run):
            gradients = run.backward({(): upstream}).input_gradients
            named = {Subject("gradient", inputs.name(at)): g for at, g in gradients.items()}
            return {OUTPUT: run.outputs} | named

        self.sample = results(first)
        self.actual = results(Oracle(case.parallel).rounded(case.inputs, {}))
        self.observation = Observation(
            grid=Grid.of(world=1),
            results=whole(self.actual),
            inputs=inputs,
            outputs={OUTPUT: ()},
            grad_outputs={(): Partials(upstream, [upstream])},
            microbatches=case.world,  # either way, it is the number of terms in a sum
        )
        self.expected = OracleReference(oracle, Overrides().ignores).expect(self.observation)

    def records(self, results):
        observed = replace(self.observation, results=whole(results))
        return [outcome.record for outcome in compare(observed, self.expected, Overrides())]

    def truth(self, subject):
        return self.expected.baseline(subject).truth

    def peers_fail(self, subject, actual):
        sample, truth = self.sample[subject], self.truth(subject)
        rtol = ASSERT_CLOSE_RTOL[sample.dtype]
        ours, theirs = ((each - truth).nan_to_num(0).abs().max() for each in (actual, sample))
        return not torch.allclose(actual, sample, rtol, ASSERT_CLOSE_ATOL), bool(ours > 2 * theirs)

    def caught(self, subject, wrong):
        (record,) = self.records({subject: wrong})
        return record.verdict == "fail", *self.peers_fail(subject, wrong)


def whole(results):
    return {
        subject: Sharded(subject, "", Grid.of(world=1), [Placement(tuple(each.shape))], [each])
        for subject, each in results.items()
    }


def planted(actual, truth, error, place, rng):
    """A random error of that RMS, relative to the tensor or, if it is larger, to the row."""
    rows = actual.double().reshape(-1, actual.size(-1) if actual.dim() > 1 else 1).clone()
    size, where = rms(truth), slice(None)
    if place == "one row":
        where = rng.randrange(len(rows))
        size = max(size, rms(rows[where]))
    draws = torch.randn(rows[where].shape).to(rows)
    rows[where] += error * size * draws / rms(draws)
    return rows.view(actual.shape).to(actual.dtype)


def planted_in(quiet, actual, truth, error):
    """A random error in the quiet elements only, relative to those."""
    draws = torch.randn(actual.shape).to(truth)
    return torch.where(quiet, actual + error * rms(truth[quiet]) * draws, actual).to(actual.dtype)


def rms(tensor):
    return tensor.square().mean().sqrt()


def measure_one(seed, device):
    case, rng = problem(seed, device), random.Random(seed)
    check = Check(case)
    results = [*check.actual.values(), *check.sample.values()]
    if not case.is_masked and not all(tensor.isfinite().all() for tensor in results):
        return None  # float16 overflowed: that is no correct run
    records = dict(zip(check.actual, check.records(check.actual), strict=True))
    peers = [check.peers_fail(subject, actual) for subject, actual in check.actual.items()]
    worst = max(records.values(), key=lambda record: record.used)
    row = {
        "case": f"seed {seed}: {case.kernel}, world {case.world}, scale {case.scale}",
        "group": (str(case.dtype)[6:], "even" if case.quiet is None else "masked or uneven"),
        "alarms": [worst.verdict == "fail", *map(any, zip(*peers, strict=True))],
        "used": worst.used,
        "worst": f"{worst.name}, {worst.statistic}",
        "weak": any(record.verdict in ("weak", "blind") for record in records.values()),
        "caught": {},
    }
    # A truth that is zero has no relative error.
    large = [s for s, r in records.items() if check.truth(s).numel() >= LARGE and r.detects > 0]
    if case.quiet is None and large:
        subject = rng.choice(large)
        for error, place in [(error, at) for error in ERRORS for at in ("spread", "one row")]:
            wrong = planted(check.actual[subject], check.truth(subject), error, place, rng)
            row["caught"][place, error] = check.caught(subject, wrong)
    elif OUTPUT in large and case.quiet.any():
        quiet = case.quiet.expand_as(check.actual[OUTPUT])
        for error in ERRORS:
            wrong = planted_in(quiet, check.actual[OUTPUT], check.truth(OUTPUT), error)
            row["caught"]["unmasked" if case.is_masked else "quietest", error] = check.caught(
                OUTPUT, wrong
            )
    return row


def alarm_table(rows):
    table = Table("false alarms", "", "correct checks", *RULES, "weak")
    for group in sorted({row["group"] for row in rows}):
        own = [row for row in rows if row["group"] == group]
        counts = [sum(row["alarms"][at] for row in own) for at in range(len(RULES))]
        table.add_row(*group, *map(str, (len(own), *counts, sum(row["weak"] for row in own))))
    return table


def caught_table(rows):
    table = Table("% caught", "", "", *(f"{100 * error:g}%" for error in ERRORS), padding=0)
    for dtype in (str(dtype)[6:] for dtype in DTYPES):
        for place in ("spread", "one row", "unmasked", "quietest"):
            own = [row["caught"] for row in rows if row["group"][0] == dtype]
            own = [each for each in own if (place, ERRORS[0]) in each]
            for at, rule in enumerate(RULES):
                hits = [sum(each[place, error][at] for each in own) for error in ERRORS]
                shares = [f"{1000 * n // max(1, len(own)) / 10:g}" for n in hits]
                table.add_row(f"{dtype} ({len(own)})", place, rule, *shares)
        table.add_section()
    return table


def start_worker(settings):
    torch.set_num_threads(1)
    for name, value in (setting.split("=") for setting in settings):
        setattr(limits, name, type(getattr(limits, name))(value))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checks", type=int, default=1000)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--tune", action="store_true", help="use the even seeds")
    parser.add_argument("--set", action="append", default=[], metavar="MULTIPLE=3")
    args = parser.parse_args()
    if args.set and not args.tune:
        parser.error("--set needs --tune: the odd seeds are kept for reporting")
    seeds = range(0 if args.tune else 1, 2 * args.checks, 2)
    with multiprocessing.get_context("spawn").Pool(args.jobs, start_worker, [args.set]) as pool:
        rows = pool.map(partial(measure_one, device=args.device), seeds, 20)
    rows = [row for row in rows if row is not None]
    console = Console(width=120)
    console.print(f"{len(rows)} correct checks on {args.device}, torch {torch.__version__}")
    console.print(alarm_table(rows), caught_table(rows))
    for row in sorted(rows, key=lambda row: -row["used"])[:15]:
        where = f"{row['case']}, {row['group'][0]}, {row['worst']}"
        console.print(f"{row['used']:.0%} of its limit: {where}")


if __name__ == "__main__":
    main()
