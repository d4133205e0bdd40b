"""Iterative minimisation of a loss whose hyperparameters are constant."""
