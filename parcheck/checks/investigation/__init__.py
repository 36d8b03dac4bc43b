"""After a failure: run the oracle and the parallel side again, to learn why and where."""
