"""The process that listens for HTTP, and relays requests to replicas."""
