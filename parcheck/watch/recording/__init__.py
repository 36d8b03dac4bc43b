"""How a rank sees its calls, and writes them to its log."""
