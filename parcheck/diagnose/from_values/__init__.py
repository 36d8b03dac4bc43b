"""Hypotheses that need only the wrong tensor and its baseline."""
