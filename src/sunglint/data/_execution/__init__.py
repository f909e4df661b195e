"""Runs a plan: the executor, its operators, and the one door to remote work."""
