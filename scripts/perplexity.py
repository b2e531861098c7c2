"""The same as `quantkit perplexity`, for a debugger or a profiler."""

import sys

from quantkit.cli import main

main(["perplexity", *sys.argv[1:]])
