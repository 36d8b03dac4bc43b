"""The cause of a failure, named only after it has been tested. Runs on the root."""
