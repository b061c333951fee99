"""Manifests, folders and TFDS datasets, each read into one table of scans."""
