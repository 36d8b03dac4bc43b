"""Sees every collective of a test, and finds the faults that would hang or pass by luck.

recorder     the entry on a rank; `recording/` and `guards/` are its parts
monitor      the entry in the supervisor, without torch; `analysis/` holds its parts
log          what the one tells the other
ops          torch's collectives in one form
faults       breaks a collective on purpose, for an audit
"""
