"""The ways to get between torch and the code under test, and to see whose code is running."""
