"""How a call finds a replica that has room, and what the two ends say to each other."""
