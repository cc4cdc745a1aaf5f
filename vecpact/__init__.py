"""Export embedding models, and make a Qdrant index accept only vectors that match its contract.

Each public name is imported on first use. `__init__.pyi` declares the same names for type checkers.
"""

from vecpact import _exports

__all__ = _exports.list_public_names()
__dir__ = _exports.list_public_names
__getattr__ = _exports.import_public_name
