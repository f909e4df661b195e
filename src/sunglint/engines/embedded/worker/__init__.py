"""The worker process: runs tasks one after another, or hosts one actor."""
