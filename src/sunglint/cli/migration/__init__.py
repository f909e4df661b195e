"""The parts of `sunglint migrate`: reading files, changing imports, and finding what we lack."""
