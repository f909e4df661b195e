"""The methods of `Dataset`, a file for each topic."""
