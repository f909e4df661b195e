"""The process that serves the pages and the API. `core.dashboard` starts it."""
