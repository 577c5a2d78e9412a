"""What forward and backward together may cost."""

import math
from typing import NamedTuple


class Limits(NamedTuple):
    waits: int = 0
    uploads: int = 0
    comparisons: int = 0  # of the ranks' plans
    launches: int = 4  # each way, the kernel and one element-wise step
    copies: float = 0  # of Q, K, V, the output or their gradients

    def assert_transfers(self, counts):
        counts.assert_at_most(waits=self.waits, uploads=self.uploads, comparisons=self.comparisons)

    def assert_work(self, counts):
        counts.assert_at_most(launches=self.launches, copies=self.copies)


WARM = Limits()
NEW_PLAN = Limits(uploads=1)
WRAPPED = Limits(launches=8)  # sinks, and tables that get gradients
BLANKED = Limits(launches=7)  # zeros for padding: in V, then in Q, K, V and the output's gradient

DROPOUT = Limits(launches=17)  # two forward kernels, one backward, and what joins them
MOBA = Limits(launches=108, copies=math.inf)  # choosing blocks and gathering queries is its method
# Whole methods, with their loss or gates and the test's own loss.
DSA, NSA = Limits(launches=25), Limits(launches=91)
# For each stage a rank packs K and V in both passes, unpacks them, and sums their gradients.
SHARDED = Limits(launches=55, copies=13)
