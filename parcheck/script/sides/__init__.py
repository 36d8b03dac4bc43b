"""Where the oracle runs when it is not the tested script: another commit, or another Python."""
