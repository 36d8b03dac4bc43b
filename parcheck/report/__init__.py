"""Results to the terminal, JSON, CSV, Markdown and HTML. Nothing here knows torch."""
