"""From a manifest and its images to a store, and from a store to batches."""
