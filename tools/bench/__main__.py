"""`python -m warploom.tools.bench`."""

import sys

from . import main

sys.exit(main())
