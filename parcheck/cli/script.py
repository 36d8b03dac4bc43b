"""`parcheck script`: does an unedited script train the same on N ranks, or after a change?"""

from __future__ import annotations

import argparse
import os
import shlex
import sys
import time
from contextlib import ExitStack, closing
from pathlib import Path

from rich.console import Console

from parcheck.containment.rules import Permissions
from parcheck.errors import UsageError
from parcheck.launch import environment
from parcheck.launch.devices import Devices, find_devices
from parcheck.plugin.options import OPTIONS, SCRIPT_OPTIONS, Settings, read_settings
from parcheck.plugin.recording import describe_run
from parcheck.plugin.weak import strict_failure
from parcheck.report import terminal
from parcheck.report.account import print_account
from parcheck.report.writer import RunWriter
from parcheck.results import Account, Cell
from parcheck.script.conclusion import conclude
from parcheck.script.request import Request, open_sandboxes
from parcheck.script.sides.commit import checked_out
from parcheck.script.sides.python import lent_parcheck

TRAINS_THE_SAME, TRAINS_OTHERWISE, CANNOT_TELL = 0, 1, 4

_TIMEOUT = 600.0  # a script loads its data and may evaluate first
_SHARED = {
    "world": "the number of ranks (default 2); 1 compares two versions of a script",
    "device": "cpu, cuda, or auto (the default): cuda if there is a GPU",
    "seed": "for a script that sets no seed of its own (default 0)",
    "timeout": f"seconds for each run of the script (default {_TIMEOUT:g})",
    "out": "the folder for the reports (default reports)",
    "strict": "exit with 1 if the pass is weak, or could hide a bug",
    "preload": "slow imports to make once, for all the runs",
}
_OPTIONS = [option for option in OPTIONS if option.name in _SHARED] + list(SCRIPT_OPTIONS)
_TAKE_ARGUMENTS = ("--one-rank-args", "--one-rank-extra-args")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False
    for option in _OPTIONS:
        keywords = option.argparse_keywords()
        keywords["help"] = _SHARED.get(option.name, option.help)
        if option.name == "ignore":
            keywords["action"] = "append"
        parser.add_argument(f"--{option.flag}", **keywords)
    parser.add_argument("--oracle-commit", metavar="REV", help="run the oracle from this commit")
    parser.add_argument("--oracle-python", metavar="PATH", help="run it under this interpreter")
    parser.add_argument(
        "--allow-write",
        action="append",
        default=[],
        metavar="PATH",
        help="let the script really write and delete there, in each of its runs; may be repeated",
    )
    parser.add_argument("--network", action="store_true", help="let it reach beyond loopback")
    parser.add_argument(
        "--uncontained", action="store_true", help="run it even if the kernel can contain nothing"
    )
    parser.add_argument("-m", "--module", action="store_true", help="SCRIPT is a module's name")
    parser.add_argument("script", metavar="SCRIPT", help="what you would give to torchrun")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, metavar="ARGS", help="its arguments")
    parser.epilog = (
        "But for --allow-write, --network, --uncontained and --oracle-*, each long option is also "
        "a key of [tool.parcheck] in pyproject.toml. Exit codes: 0 it trains the same, 1 it does "
        "not, 4 cannot tell. Example: parcheck script --world 4 train.py --lr 3e-4"
    )


def join_values(words: list[str]) -> list[str]:
    """Joins --one-rank-args to its value, which argparse would take for another option."""
    for flag in _TAKE_ARGUMENTS:
        if flag in words[:-1]:
            at = words.index(flag)
            words = [*words[:at], f"{flag}={words[at + 1]}", *words[at + 2 :]]
    return words


def main(args: argparse.Namespace) -> int:
    for option in _OPTIONS:
        if (value := getattr(args, f"parcheck_{option.field}")) is not None:
            option.read(value, f"--{option.flag}")
    settings = read_settings(args, Path.cwd(), Path.cwd())
    requests = [_request(args, settings, world) for world in _worlds(args, settings)]
    with ExitStack() as stack:
        notes = _give_oracle_its_side(args, requests, stack)
        statuses = {cell.status for cell in _judge_all(requests, settings, notes)}
    if "fail" in statuses:
        return TRAINS_OTHERWISE
    return CANNOT_TELL if "error" in statuses else TRAINS_THE_SAME


def _give_oracle_its_side(
    args: argparse.Namespace, requests: list[Request], stack: ExitStack
) -> list[str]:
    """Set up its commit and its interpreter. Returns what there is to say of them."""
    first, notes = requests[0], []
    checkout, python = None, None
    if args.oracle_commit is not None:
        checkout = stack.enter_context(checked_out(args.oracle_commit))
        if not (first.is_module or os.path.isfile(checkout.locate(first.target))):
            raise UsageError(f"--oracle-commit: {checkout.commit} has no {first.target}")
    if args.oracle_python is not None:
        python, packages = stack.enter_context(lent_parcheck(args.oracle_python))
        notes.append(f"The oracle's Python has {', '.join(packages) or 'the same versions'}.")
    for request in requests:
        request.checkout, request.python = checkout, python
    is_other = python or (checkout and not checkout.is_working_tree)
    if first.world == 1 and first.arguments == first.one_rank_arguments and not is_other:
        notes.append("The two sides are the same, so this only tests whether it repeats itself.")
    return notes


def _judge_all(requests: list[Request], settings: Settings, notes: list[str]) -> list[Cell]:
    devices = find_devices(settings.device)
    for request in requests:
        devices.require_room(request.world)
    command = f"parcheck {shlex.join(sys.argv[1:])}"
    where = devices.describe(request.world for request in requests)
    out = settings.out or Path("reports")
    writer = RunWriter(out, describe_run(command, Path.cwd(), where, settings.seed))
    console, cells = Console(highlight=False), []
    try:
        for request in requests:
            terminal.print_prose(console, f"{request.target} at world {request.world}: {where}", 0)
            cell, account = _judge(request, devices, command, console)
            cell.warnings[:0] = notes
            has_passed = cell.status in ("pass", "weak")
            if settings.strict and has_passed and (failure := strict_failure(cell)):
                cell.status, cell.cause, cell.message = "fail", failure.cause, failure.text
            cell.account = conclude(account, request, cell)
            print_account(console, cell, cell.account)
            cells.append(cell)
            writer.add(cell)
    finally:
        writer.finish("finished" if len(cells) == len(requests) else "interrupted")
    terminal.print_name(console, f"Report: {writer.folder / 'index.html'}", indent=0)
    return cells


def _worlds(args: argparse.Namespace, settings: Settings) -> list[int]:
    """A list of worlds may be meant for tests too. There, 1 says nothing of a script."""
    has_other_oracle = args.oracle_commit is not None or args.oracle_python is not None
    worlds = settings.world or (2,)
    return [world for world in worlds if world > 1 or has_other_oracle] or [1]


def _request(args: argparse.Namespace, settings: Settings, world: int) -> Request:
    if environment.is_under_torchrun() or environment.launcher_of_copies():
        raise UsageError("parcheck script starts the ranks itself: run it once, with no launcher")
    if not (args.module or Path(args.script).is_file()):
        raise UsageError(
            f"there is no script {args.script} (for a module, give -m before its name)"
        )
    one_rank = args.arguments if settings.one_rank_args is None else settings.one_rank_args
    return Request(
        args.script,
        args.module,
        args.arguments,
        [*one_rank, *settings.one_rank_extra_args],
        world,
        settings.steps,
        settings.seed,
        settings.timeout or _TIMEOUT,
        settings.batches,
        settings.local_batch_norm,
        settings.preload,
        Permissions(tuple(map(_writable, args.allow_write)), args.network, args.uncontained),
        settings.ignore,
        settings.layouts,
    )


def _writable(word: str) -> str:
    """The real path for an --allow-write. The kernel can allow only what is there."""
    if not word.strip():
        raise UsageError("--allow-write needs the path of a folder or a file")
    path = Path(os.path.realpath(os.path.expanduser(word)))
    try:
        if not path.exists() and path.suffix[1:].isalpha():
            raise UsageError(f"--allow-write: there is no {path}. Create it, or name its folder")
        if not path.exists():
            path.mkdir(parents=True)
    except OSError as error:
        raise UsageError(f"--allow-write: cannot make {path}: {error.strerror}") from None
    return str(path)


def _judge(
    request: Request, devices: Devices, command: str, console: Console
) -> tuple[Cell, Account]:
    name, began = shlex.join([request.target, *request.arguments]), time.monotonic()
    cell = Cell(f"{name}[world{request.world}]", name, "pass", request.world, seed=request.seed)
    cell.device, cell.rerun = devices.device, command
    cell.backend = "nccl" if devices.device == "cuda" else "gloo"
    with open_sandboxes(request) as sandboxes, console.status("starting") as status:
        containment = sandboxes.tested.describe()
        terminal.print_labelled(console, "contained", containment)
        # These load torch, which the fork server does meanwhile too.
        from parcheck.script.runs import ScriptRunner
        from parcheck.script.verdict import ScriptVerdict

        def progress(what: str, step: int) -> None:
            status.update(f"running it {what}: step {step}" if step else f"running it {what}")
            if not (step or console.is_terminal):
                terminal.print_prose(console, f"running it {what}", 2, "dim")

        with closing(ScriptRunner(request, sandboxes, devices, progress)) as runner:
            verdict = ScriptVerdict(runner, cell)
            verdict.reach()
    cell.seconds = time.monotonic() - began
    account = verdict.account
    account.device, account.containment = devices.describe([request.world]), containment
    return cell, account
