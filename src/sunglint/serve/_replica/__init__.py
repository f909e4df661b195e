"""One replica: the user's code, and the calls that reach it."""
