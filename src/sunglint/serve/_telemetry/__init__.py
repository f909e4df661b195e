"""Serve's metrics and logs."""
