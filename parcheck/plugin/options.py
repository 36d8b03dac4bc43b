"""The options. Each is a flag of `parcheck run`, `--parcheck-<name>` and a [tool.parcheck] key."""

from __future__ import annotations

import difflib
import math
import re
import shlex
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from parcheck.errors import UsageError
from parcheck.plugin import pyproject

_DTYPES = {
    "float32": ("fp32", "f32", "float"),
    "float16": ("fp16", "f16", "half"),
    "bfloat16": ("bf16",),
    "float64": ("fp64", "f64", "double"),
}
_MOST_STEPS = 1000
_DEVICES = {"auto": "auto", "cpu": "cpu", "cuda": "cuda", "gpu": "cuda"}
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


@dataclass
class Settings:
    golden_dir: Path
    world: tuple[int, ...] = ()
    dtype: tuple[str, ...] = ()
    device: str = "auto"
    seed: int = 0
    timeout: float | None = None
    out: Path | None = None
    preload: tuple[str, ...] = ()
    update_golden: bool = False
    dump: bool = False
    watch: bool = True
    guard_async: bool = True
    guard_streams: bool = True
    search: bool = True
    strict: bool = False
    debug_rank: int | None = None
    steps: int = 3
    batches: str = ""
    layouts: str = ""
    one_rank_args: tuple[str, ...] | None = None
    one_rank_extra_args: tuple[str, ...] = ()
    local_batch_norm: bool = False
    ignore: tuple[str, ...] = ()


def parse_worlds(value: Any) -> tuple[int, ...]:
    worlds = [_whole(word) for word in _words(value)]
    if not worlds or any(world is None or world < 1 for world in worlds):
        raise ValueError("a world is a whole number from 1 up, as in 4 or 2,4,8")
    return tuple(dict.fromkeys(filter(None, worlds)))


def parse_dtypes(value: Any) -> tuple[str, ...]:
    names = {alias: name for name, aliases in _DTYPES.items() for alias in (name, *aliases)}
    words = [word.lower().removeprefix("torch.") for word in _words(value)]
    if not words or any(word not in names for word in words):
        choices = ", ".join(f"{name} ({aliases[0]})" for name, aliases in _DTYPES.items())
        raise ValueError(f"choose from {choices}")
    return tuple(dict.fromkeys(names[word] for word in words))


def parse_seconds(value: Any) -> float:
    try:
        seconds = float(str(value).strip().lower().removesuffix("s"))
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise ValueError("give a number of seconds above 0, as in 120 or 2.5")
    return seconds


def _device(value: Any) -> str:
    if (word := str(value).strip().lower()) not in _DEVICES:
        raise ValueError("choose from auto, cpu, cuda (CUDA_VISIBLE_DEVICES picks the GPUs)")
    return _DEVICES[word]


def _natural(value: Any) -> int:
    number = _whole(str(value).strip())
    if number is None or number >= 2**63:
        raise ValueError("give a whole number from 0 to 2**63 - 1")
    return number


def _modules(value: Any) -> tuple[str, ...]:
    names = _words(value)
    if not all(part.isidentifier() for name in names for part in name.split(".")):
        raise ValueError("give module names, as in transformers,my_package.models")
    return tuple(names)


def _steps(value: Any) -> int:
    if not 1 <= (steps := _whole(str(value).strip()) or 0) <= _MOST_STEPS:
        raise ValueError(f"give a whole number from 1 to {_MOST_STEPS}")
    return steps


def _function(value: Any) -> str:
    if not re.fullmatch(r"[\w.-]+:[\w.]+", name := re.sub(r"\s", "", str(value))):
        raise ValueError("give module:function, as in train:get_batch or data:Loader.next_batch")
    return name


def _dict_name(value: Any) -> str:
    try:
        return _function(value)
    except ValueError:
        raise ValueError("give module:name, as in layouts:LAYOUTS") from None


def _arguments(value: Any) -> tuple[str, ...]:
    return tuple(map(str, value) if is_list(value) else shlex.split(str(value)))


def _globs(value: Any) -> tuple[str, ...]:
    return tuple(str(glob).strip() for glob in (value if is_list(value) else [value]))


def _folder(value: Any) -> Path:
    if not isinstance(value, str) or not value.strip():
        raise ValueError("give the path of a folder")
    return Path(value.strip()).expanduser()


def _boolean(value: Any) -> bool:
    if (word := str(value).strip().lower()) not in _BOOLEANS:
        raise ValueError("choose true or false")
    return _BOOLEANS[word]


def _words(value: Any) -> list[str]:
    text = ",".join(map(str, value)) if is_list(value) else str(value)
    return re.findall(r"[^\s,]+", text)


def _whole(word: str) -> int | None:
    return int(word) if word.isdecimal() and len(word) < 100 else None


def is_list(value: Any) -> bool:
    return isinstance(value, list | tuple | range)


@dataclass(frozen=True)
class Option:
    name: str
    parse: Callable[[Any], Any]
    metavar: str  # empty for a switch
    help: str
    inverted: bool = False  # the switch is --no-<name>

    @property
    def flag(self) -> str:
        return f"no-{self.name}" if self.inverted else self.name

    @property
    def field(self) -> str:
        return self.name.replace("-", "_")

    def argparse_keywords(self) -> dict[str, Any]:
        common = {"dest": f"parcheck_{self.field}", "default": None, "help": self.help}
        if self.metavar:
            return common | {"metavar": self.metavar}
        return common | {"action": "store_const", "const": not self.inverted}

    def read(self, value: Any, source: str) -> Any:
        try:
            return self.parse(value)
        except ValueError as error:
            raise UsageError(f"bad {source} {value!r}: {error}") from None


OPTIONS = (
    Option("world", parse_worlds, "N,N", "numbers of ranks; replaces each test's list of worlds"),
    Option("dtype", parse_dtypes, "T,T", "of fp32, fp16, bf16, fp64; replaces each test's list"),
    Option("device", _device, "DEVICE", "cpu, cuda, or auto (the default): cuda if there is a GPU"),
    Option("seed", _natural, "N", "the seed that every test starts from (default 0)"),
    Option("timeout", parse_seconds, "S", "seconds for a test that sets none (default 120)"),
    Option("out", _folder, "DIR", "the folder for the reports (for parcheck run: reports)"),
    Option("preload", _modules, "MODULES", "slow imports to make once, before ranks are forked"),
    Option("golden-dir", _folder, "DIR", "the folder of golden tensors (default ROOTDIR/golden)"),
    Option("update-golden", _boolean, "", "record golden tensors from the checks that pass"),
    Option("dump", _boolean, "", "save the tensors of failed comparisons under OUT/dumps"),
    Option("watch", _boolean, "", "do not watch collectives for mismatches and deadlocks", True),
    Option("search", _boolean, "", "run nothing again to find the cause of a mismatch", True),
    Option("strict", _boolean, "", "fail tests that are weak or give a HiddenBugWarning"),
    Option("guard-async", _boolean, "", "do not guard the buffers of async calls", True),
    Option("guard-streams", _boolean, "", "do not look for races between CUDA streams", True),
    Option("debug-rank", _natural, "R", "the rank that stops at breakpoint() and --pdb"),
)
# Only `parcheck script` has these as flags.
SCRIPT_OPTIONS = (
    Option("steps", _steps, "N", "how many optimizer steps to compare (default 3)"),
    Option("batches", _function, "MODULE:FUNCTION", "the function that returns each batch"),
    Option("layouts", _dict_name, "MODULE:NAME", "a dict of the layouts that are not worked out"),
    Option(
        "one-rank-args", _arguments, "'ARGS'", "the script's arguments at one rank, all of them"
    ),
    Option("one-rank-extra-args", _arguments, "'ARGS'", "added to its arguments at one rank"),
    Option("ignore", _globs, "GLOB", "weights and buffers not to compare; may be repeated"),
    Option("local-batch-norm", _boolean, "", "accept that BatchNorm sees only its rank's samples"),
)
_COMMAND_LINE_ONLY = ("allow-write", "network", "uncontained")


def read_settings(flags: Any, root: Path, cwd: Path) -> Settings:
    """From [tool.parcheck] at or above `root`, overridden by the parsed `flags`."""
    settings = Settings(golden_dir=root / "golden")

    def put(option: Option, value: Any, source: str, base: Path) -> None:
        value = option.read(value, source)
        setattr(settings, option.field, base / value if isinstance(value, Path) else value)

    file, table = pyproject.own_table(root)
    by_name = {option.name: option for option in OPTIONS + SCRIPT_OPTIONS}
    for key, value in table.items():
        name = key.strip().lower().replace("_", "-")
        if name in _COMMAND_LINE_ONLY:
            raise UsageError(
                f"{key} in [tool.parcheck] of {file} would loosen a script's containment, which "
                f"a project's file may not do: give --{name} on the command line"
            )
        if name not in by_name:
            raise UsageError(
                f"unknown key {key!r} in [tool.parcheck] of {file}{hint(name, by_name)}"
            )
        if any(isinstance(each, dict | list) for each in (value if is_list(value) else [value])):
            raise UsageError(f"{key} in [tool.parcheck] of {file} is nested: give plain values")
        put(by_name[name], value, f"[tool.parcheck] value in {file}: {key} =", file.parent)
    for option in by_name.values():
        if (value := getattr(flags, f"parcheck_{option.field}", None)) is not None:
            put(option, value, f"--parcheck-{option.flag}", cwd)
    return settings


def hint(word: str, choices: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(choices), n=1)
    guess = f" (did you mean {close[0]!r}?)" if close else ""
    return f"{guess}: choose from {', '.join(choices)}"
