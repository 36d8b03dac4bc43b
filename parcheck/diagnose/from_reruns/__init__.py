"""Hypotheses that have the ranks run their pass again."""
