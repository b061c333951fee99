"""Federated training: its core, studies of it, and consortia of real hospitals."""
