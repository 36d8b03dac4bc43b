"""The parallel side, run again after a failure as the diagnosis asks."""
