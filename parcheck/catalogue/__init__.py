"""Bugs that really happen, each beside its correct twin. `parcheck selftest` runs them.

A case's parameter is the cause that its fault should be given, or "correct" for the twin.
"""

CORRECT = "correct"
FILES = ("sums.py", "positions.py", "training.py", "communication.py", "sound.py")
