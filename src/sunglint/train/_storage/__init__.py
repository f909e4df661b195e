"""A run's folder, on any filesystem: its checkpoints, index, lock, journal and logs."""
