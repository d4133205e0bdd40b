"""The model as data: a factorization, its offset, its gene weights and its penalties."""
