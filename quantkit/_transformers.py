"""transformers' own command line, with quantkit imported.

Its server loads models in spawned processes. Those import the main module again, and with this one the package.
"""

from transformers.cli.transformers import main

if __name__ == "__main__":
    main()
