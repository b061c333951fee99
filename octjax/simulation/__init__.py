"""Synthetic cohorts, written as ordinary manifests."""
