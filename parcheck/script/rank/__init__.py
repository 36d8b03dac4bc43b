"""What runs on a rank: the script, in a private folder and under hooks that record it."""
