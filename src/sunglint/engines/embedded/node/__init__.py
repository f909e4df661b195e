"""The node process: the I/O around the scheduler. All of it runs on one thread."""
