"""Measures the load on deployments, and decides how many replicas each should have."""
