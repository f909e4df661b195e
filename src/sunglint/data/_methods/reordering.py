"""The methods that move rows between blocks."""

from sunglint.data._methods.base import DatasetBase


class ReorderingMethods(DatasetBase):
    pass
