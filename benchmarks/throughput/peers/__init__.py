"""BYOL-ME, SimCLR-ME and TC in PyTorch, written from the papers. Nothing here imports JAX."""
