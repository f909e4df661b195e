"""The methods that make one dataset of several."""

from sunglint.data._methods.base import DatasetBase


class CombiningMethods(DatasetBase):
    pass
