"""`parcheck script`: does an unedited script train the same on several ranks as on one?"""

from __future__ import annotations

import argparse
import os
import shlex
import sys
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

from rich.console import Console

from parcheck.containment.rules import Permissions
from parcheck.errors import UsageError
from parcheck.launch import environment
from parcheck.launch.devices import Devices, find_devices
from parcheck.plugin.options import OPTIONS, SCRIPT_OPTIONS, Settings, read_settings
from parcheck.plugin.recording import describe_run
from parcheck.report import overview, terminal
from parcheck.report.text import duration, plural, share
from parcheck.report.writer import RunWriter
from parcheck.results import Cell, Kind
from parcheck.script.request import Request, open_sandbox

TRAINS_THE_SAME, TRAINS_OTHERWISE, CANNOT_TELL = 0, 1, 4

_TIMEOUT = 600.0  # a script loads its data and may evaluate first
_SHARED = {
    "world": "the number of ranks (default 2)",
    "device": "cpu, cuda, or auto (the default): cuda if there is a GPU",
    "seed": "for a script that sets no seed of its own (default 0)",
    "timeout": f"seconds for each run of the script (default {_TIMEOUT:g})",
    "out": "the folder for the reports (default reports)",
    "preload": "slow imports to make once, for all the runs",
}
_OPTIONS = [option for option in OPTIONS if option.name in _SHARED] + list(SCRIPT_OPTIONS)
_ORACLE = "the script at one rank, on the ranks' weights and data"
_KINDS = {
    Kind.WEIGHT: "initial weights ({})",
    Kind.LOSS: "losses ({})",
    Kind.GRADIENT: "gradients ({})",
    Kind.NORM: "norms ({})",
    Kind.CLIPPED_GRADIENT: "clipped gradients ({})",
    Kind.UPDATE: "updates ({})",
    Kind.BUFFER: "buffers ({})",
    Kind.SAMPLES: "samples",
    Kind.SCHEDULE: "learning rates",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False
    for option in _OPTIONS:
        keywords = option.argparse_keywords()
        keywords["help"] = _SHARED.get(option.name, option.help)
        parser.add_argument(f"--{option.flag}", **keywords)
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
        "But for --allow-write, --network and --uncontained, each long option is also a key of "
        "[tool.parcheck] in pyproject.toml. Exit codes: 0 it trains the same, 1 it does not, "
        "4 cannot tell. "
        "Example: parcheck script --world 4 train.py --lr 3e-4"
    )


def join_values(words: list[str]) -> list[str]:
    """Joins --one-rank-args to its value, which argparse would take for another option."""
    flag = "--one-rank-args"
    at = words.index(flag) if flag in words[:-1] else None
    return words if at is None else [*words[:at], f"{flag}={words[at + 1]}", *words[at + 2 :]]


def main(args: argparse.Namespace) -> int:
    for option in _OPTIONS:
        if (value := getattr(args, f"parcheck_{option.field}")) is not None:
            option.read(value, f"--{option.flag}")
    settings = read_settings(args, Path.cwd(), Path.cwd())
    requests = [_request(args, settings, world) for world in _worlds(args, settings)]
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
            cells.append(_judge(request, devices, command, console))
            writer.add(cells[-1])
    finally:
        writer.finish("finished" if len(cells) == len(requests) else "interrupted")
    terminal.print_name(console, f"Report: {writer.folder / 'index.html'}", indent=0)
    statuses = {cell.status for cell in cells}
    if "fail" in statuses:
        return TRAINS_OTHERWISE
    return CANNOT_TELL if "error" in statuses else TRAINS_THE_SAME


def _worlds(args: argparse.Namespace, settings: Settings) -> list[int]:
    if worlds := [world for world in settings.world or (2,) if world > 1]:
        return worlds
    raise UsageError("a script is compared with itself at one rank, so --world must be 2 or more")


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
        list(one_rank),
        world,
        settings.steps,
        settings.seed,
        settings.timeout or _TIMEOUT,
        settings.batches,
        settings.local_batch_norm,
        settings.preload,
        Permissions(tuple(map(_writable, args.allow_write)), args.network, args.uncontained),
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


def _judge(request: Request, devices: Devices, command: str, console: Console) -> Cell:
    name, began = shlex.join([request.target, *request.arguments]), time.monotonic()
    cell = Cell(f"{name}[world{request.world}]", name, "pass", request.world, seed=request.seed)
    cell.device, cell.rerun = devices.device, command
    cell.backend = "nccl" if devices.device == "cuda" else "gloo"
    with closing(open_sandbox(request)) as sandbox, console.status("starting") as status:
        terminal.print_labelled(console, "contained", sandbox.describe())
        # These load torch, which the fork server does meanwhile too.
        from parcheck.script.runs import ScriptRunner
        from parcheck.script.verdict import ScriptVerdict

        def progress(what: str, step: int) -> None:
            status.update(f"running it {what}: step {step}" if step else f"running it {what}")
            if not (step or console.is_terminal):
                terminal.print_prose(console, f"running it {what}", 2, "dim")

        with closing(ScriptRunner(request, sandbox, devices, progress)) as runner:
            verdict = ScriptVerdict(runner, cell)
            verdict.reach()
    cell.seconds = time.monotonic() - began
    _print(console, cell, verdict.data, verdict.steps)
    return cell


def _print(console: Console, cell: Cell, data: str, steps: int) -> None:
    console.print()
    if data:
        terminal.print_labelled(console, "oracle", _ORACLE)
        terminal.print_labelled(console, "data", data)
    passed = Counter(c.kind for c in cell.comparisons if c.verdict == "pass")
    if matching := [words.format(passed[kind]) for kind, words in _KINDS.items() if passed[kind]]:
        terminal.print_labelled(console, "matching", ", ".join(matching))
    left_out = (f"{c.kind}: {c.note}" for c in cell.comparisons if c.verdict == "ignored")
    for words in dict.fromkeys(left_out):
        terminal.print_labelled(console, "left out", words)
    for words in cell.warnings:
        terminal.print_labelled(console, "note", words)
    if cell.message:
        console.print()
        terminal.print_verbatim(console, cell.message)
    used, taken = share(overview.most_used([cell])), plural(steps, "optimizer step")
    same = f"trains the same on {cell.world} ranks as on one"
    title, style = {
        "fail": (f"FAIL: it does not train the same on {cell.world} ranks ({cell.cause})", "red"),
        "error": ("CANNOT TELL", "yellow"),
        "weak": (f"WEAK: it {same}, as far as rounding lets that be seen", "yellow"),
        "pass": (f"PASS: it {same} for {taken}, using {used} of the error allowed", "green"),
    }[cell.status]
    terminal.print_heading(console, f"{title}  [{duration(cell.seconds)}]", f"bold {style}")
