"""The fast generation step."""

from quantkit.decode.generate import optimize

__all__ = ["optimize"]
