"""The ranks' data, pooled by step and made into the batches that one rank takes."""
