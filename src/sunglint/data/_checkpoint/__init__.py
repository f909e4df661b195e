"""Lets a batch job resume: which rows it has committed, and the plan that leaves them out."""
