"""Batches in which sequences store their shared prefixes once."""

from flexattn_zoo.trees.packing import PackedTree, pack_tree

__all__ = ["PackedTree", "pack_tree"]
