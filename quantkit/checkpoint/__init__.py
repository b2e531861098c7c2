"""Checkpoints on disk: reading, validating and writing them. Nothing here knows transformers."""
