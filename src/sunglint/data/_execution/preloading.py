"""The slow imports that a template makes once for all of a dataset's workers."""

import importlib.util

# Arrow imports pandas, if it is there, the first time that it converts an array.
DATA_MODULES = ("sunglint.data", *(["pandas"] if importlib.util.find_spec("pandas") else []))
"""What every worker of a dataset needs."""
