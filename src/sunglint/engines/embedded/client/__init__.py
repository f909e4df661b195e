"""The engine as a driver or a worker sees it: a connection to the node, and local state."""
