"""The one training step, and the loop, checkpoints and logs around it."""
