"""The kernels, and the choice between them. Nothing here knows of ranks."""

from flexattn_zoo.backends.choice import NAMES, last_used

__all__ = ["NAMES", "last_used"]
