"""The methods that group and aggregate."""

from sunglint.data._methods.base import DatasetBase


class GroupingMethods(DatasetBase):
    pass
