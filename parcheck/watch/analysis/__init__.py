"""What the ranks' logs prove together. It runs in the supervisor, and imports no torch."""
