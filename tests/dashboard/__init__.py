"""A package, so that the live session which these tests share ends with the last of them."""
