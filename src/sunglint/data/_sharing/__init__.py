"""Shares each subcluster fairly among the datasets that run on it, in any process."""
