"""What runs on the ranks: check, check_training, the single-tensor assertions and goldens."""
