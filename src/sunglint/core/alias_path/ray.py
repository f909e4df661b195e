"""What `import ray` finds first in a child that inherited an aliased process's `sys.path`."""

import importlib
import sys

# The importer is given whatever `sys.modules` holds under this name when the file ends.
del sys.modules[__name__]
importlib.import_module("sunglint.core.ray_alias").activate()
