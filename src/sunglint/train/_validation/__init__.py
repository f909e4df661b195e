"""Validates checkpoints as remote work, while training goes on."""
