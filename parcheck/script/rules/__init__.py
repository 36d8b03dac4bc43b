"""What a script must get right besides its numbers: its start, its samples and its schedule."""
