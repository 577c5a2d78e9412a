"""Pictures of variants and plans. matplotlib loads when the first one is drawn."""

from flexattn_zoo.plots.drawing import plot, thumbnail

__all__ = ["plot", "thumbnail"]
