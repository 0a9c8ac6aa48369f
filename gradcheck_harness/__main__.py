"""`python -m gradcheck_harness`."""

import sys
from pathlib import Path

from .cli import main

# As for the `gradcheck` command, a checkout of TE in the working directory is not "installed".
if sys.path[0] == str(Path.cwd()):
    del sys.path[0]
main()
