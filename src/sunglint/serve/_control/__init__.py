"""Decides which replicas and ingresses run, and runs them. No request passes through here."""
