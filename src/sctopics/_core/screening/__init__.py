"""Detection, before a fit, of artifacts that it would model as topics."""
