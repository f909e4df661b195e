"""What a dataset is, and how that is optimised. Nothing here starts any work."""
