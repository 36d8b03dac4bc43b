"""What is switched off or stood in for, so that a script runs here and repeats itself."""
