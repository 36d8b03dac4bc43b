"""Why a comparison failed. `hypotheses.py` lists what is tried, and `explain.py` tries it."""
