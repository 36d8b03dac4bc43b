"""Does an unedited script train the same on several ranks as on one?

`rank/` runs the script and records it. The rest runs in the command's own process: it pools the
ranks' data, has the script run at one rank on that data and those weights, and compares.
"""

import textwrap


class _NoVerdict(Exception):
    """There is no verdict to be had. The message has the reason and the way out."""


CannotTell = _NoVerdict


def quoted(text: str) -> str:
    """To follow a reason."""
    return "\n\n" + textwrap.indent(text, "    ") if text else ""
