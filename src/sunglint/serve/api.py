"""Ray's second import path for all that `serve` itself provides."""

from sunglint.serve import *  # noqa: F403
