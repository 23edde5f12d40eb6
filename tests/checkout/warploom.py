"""With this folder on Python's path, `import warploom` loads this checkout, whatever else is installed."""

import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

spec = spec_from_file_location(__name__, Path(__file__).resolve().parents[2] / "__init__.py")
sys.modules[__name__] = package = module_from_spec(spec)
spec.loader.exec_module(package)
