from tests.train.conftest import fit

__all__ = ["fit"]
