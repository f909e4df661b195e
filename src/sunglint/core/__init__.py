"""What a user holds, and the protocol that engines implement. Internal: import `sunglint`."""
