"""The pairs, samplers and loader that make batches from a store."""
