"""Trained models and encoders: applying them, their files and their exports."""
