"""Finds which of the ranks' weights is which part of one rank's, and renames their recordings."""
