"""What parcheck says of the faults in fresh_faults/, from which no hypothesis was written.

For each fault this prints the cause, and whether the lines that the message names hold the one
that is marked `# fault`. Whether a cause is true takes reading: fresh_faults/labels.csv has the
labels of the first run, and a cause that has changed since is pointed out.
"""

import argparse
import csv
import linecache
import re
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

from parcheck.report import store

FOLDER = Path(__file__).resolve().parent / "fresh_faults"


def is_marked(file, first, last=None):
    numbers = range(int(first), int(last or first) + 1)
    return any("# fault" in linecache.getline(str(FOLDER / Path(file).name), n) for n in numbers)


def place(cell):
    if cell.line:
        return "the line" if is_marked(*cell.line.rsplit(":", 1)) else "another line"
    ranges = re.findall(r"(\S+\.py):(\d+)(?:-(\d+))?", cell.message.partition("through")[2])
    if not ranges:
        return "no line"
    return "in the range" if any(is_marked(*each) for each in ranges) else "not in the range"


def main(show_messages):
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "parcheck", "run", str(FOLDER), "--out", out]
        subprocess.run(command, capture_output=True, check=False)
        cells = store.load(Path(out) / store.FILE_NAME).cells
    labels = {}
    with suppress(FileNotFoundError), (FOLDER / "labels.csv").open(newline="") as file:
        labels = {row["fault"]: row for row in csv.DictReader(file)}
    for cell in (each for each in cells if "fault]" in each.test):
        name = re.sub(r".*::test_|\[.*", "", cell.test)
        first = labels.get(name, {"cause": cell.cause, "label": "unlabelled"})
        label = first["label"] if first["cause"] == cell.cause else f"was {first['cause']}"
        print(f"{name:<56}{cell.cause or cell.status:<20}{place(cell):<22}{label}")
        if show_messages:
            print(cell.message.partition("\n  rerun")[0], end="\n\n")
    failed = [each.test for each in cells if "twin]" in each.test and each.status == "fail"]
    print("\nfirst score:", dict(Counter(row["label"] for row in labels.values())))
    print("correct twins that failed:", failed or "none")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--messages", action="store_true", help="print each failure's message too")
    main(parser.parse_args().messages)
