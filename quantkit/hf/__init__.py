"""All knowledge of transformers. Importing this package registers the quantizer."""

# First: its arrival imports this package (see quantkit/__init__.py), which must not be halfway through a module.
import transformers.modeling_utils  # noqa: F401

from quantkit.hf import quantizer  # noqa: F401
