"""Runs autoscaling rules against recorded arrivals, on a simulated clock."""
