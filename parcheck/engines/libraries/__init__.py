"""One `Engine` for each library. None imports its library: the code under test does."""
