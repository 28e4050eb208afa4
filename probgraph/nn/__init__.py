"""torch and PyTorch Geometric modules."""
