"""Hypotheses that run the oracle, or its optimizer, with a supposed fault."""
