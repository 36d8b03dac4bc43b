"""Faults that a rank finds by itself: missing waits, stream races and strided views."""
