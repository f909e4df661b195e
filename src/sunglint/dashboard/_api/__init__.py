"""The read-only JSON API: functions from a history and checked parameters to an answer."""
