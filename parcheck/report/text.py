"""The words and numbers that every report spells the same way."""

import math
import re
import sys

_SHORT_DTYPES = {"float64": "fp64", "float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")
_UNDECODED = re.compile(r"[\udc80-\udcff]+")  # the bytes of a path that the locale could not read
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def short_dtype(dtype: str) -> str:
    return _SHORT_DTYPES.get(dtype, dtype)


def dtype_order(dtype: str) -> tuple[int, str]:
    """A sort key for dtypes, the most precise first."""
    known = list(_SHORT_DTYPES)
    return (known.index(dtype) if dtype in known else len(known), dtype)


def printable(text: str) -> str:
    """Drop colour codes, read paths as UTF-8, and spell out other control characters."""
    text = _UNDECODED.sub(_as_utf8, _COLOUR_CODE.sub("", text))
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def _as_utf8(match: re.Match[str]) -> str:
    return match[0].encode(errors="surrogateescape").decode(errors="surrogateescape")


def unencodable(error: UnicodeEncodeError) -> str:
    """What to tell a user whose locale cannot spell a path."""
    start = error.object.rfind("\n", 0, error.start) + 1
    name = one_line(error.object[start:].partition("\n")[0].strip(' ",')[:200])
    fix = "rename it" if sys.getfilesystemencoding() == "utf-8" else "set PYTHONUTF8=1"
    return f"the locale's encoding, {sys.getfilesystemencoding()}, cannot spell {name}; {fix}"


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def unwrapped(message: str) -> str:
    """Join the lines that a diagnosis broke for a terminal, since a page breaks its own."""
    return re.sub(r"(?<=.{80})\n {12}(?=\S)", " ", message)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def share(used: float | None) -> str:
    """A share of an allowance: a percentage up to the limit, a multiple beyond it."""
    if used is None:
        return ""
    if not math.isfinite(used):
        return "NaN" if math.isnan(used) else "inf"
    if used <= 1:
        return f"{used:.0%}"
    return ">999x" if used >= 999.5 else f"{used:.{0 if used >= 10 else 2}f}x"


def duration(seconds: float) -> str:
    if not 60 <= seconds < math.inf:
        return f"{seconds:.1f} s"
    return "{} min {} s".format(*divmod(round(seconds), 60))


def moment(timestamp: str) -> str:
    """An ISO 8601 time in UTC, as people write it."""
    match = re.fullmatch(r"(.{10})T(\d\d:\d\d)[\d:.]*(Z|\+00:00)?", timestamp)
    return f"{match[1]} {match[2]} UTC" if match else timestamp


def lines_that_load(dump: str) -> str:
    return (
        "from safetensors.torch import load_file\n"
        f"tensors = load_file({dump!r})\n"
        'truth, parallel = tensors["truth"], tensors.get("parallel")'
    )
