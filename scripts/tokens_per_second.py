"""The same as `quantkit bench`, for a debugger or a profiler."""

import sys

from quantkit.cli import main

main(["bench", *sys.argv[1:]])
