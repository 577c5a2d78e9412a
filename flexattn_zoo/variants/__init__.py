"""What attention computes: variants, their algebra, and the catalog."""

from flexattn_zoo.variants import catalog as catalog  # registers its names
