"""`fz.check`: whether a variant is sound."""

from flexattn_zoo.checking.report import Report
from flexattn_zoo.checking.run import check

__all__ = ["Report", "check"]
