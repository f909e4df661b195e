"""Reads Train's, Data's and Serve's events. It imports none of them, so needs no extra."""
