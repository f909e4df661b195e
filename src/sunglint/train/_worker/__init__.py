"""What runs in a worker, and what it says to the controller."""
