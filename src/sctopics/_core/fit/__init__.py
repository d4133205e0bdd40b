"""From counts and a model to a factorization. Start reading at `pipeline`."""
