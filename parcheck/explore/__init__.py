"""parcheck explore: variations of a test, the search among them, and shrinking."""
