"""What attention attends to, measured without holding tokens x tokens."""

from flexattn_zoo.observing.observer import observe
from flexattn_zoo.observing.statistics import Statistics

__all__ = ["Statistics", "observe"]
