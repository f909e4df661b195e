"""The methods that select, rename, compute and filter by columns."""

from sunglint.data._methods.base import DatasetBase


class ColumnMethods(DatasetBase):
    pass
