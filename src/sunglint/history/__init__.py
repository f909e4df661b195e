"""Events, their one writer, the store and its queries. Internal: see `sunglint.util.state`."""
