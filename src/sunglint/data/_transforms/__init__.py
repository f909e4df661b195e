"""The steps that change each block by itself."""
