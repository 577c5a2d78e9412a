"""Context parallelism for any variant: plan with no communication, then exchange and attend."""

from flexattn_zoo.parallel.functional import attention
from flexattn_zoo.parallel.planning import Plan, plan

__all__ = ["Plan", "attention", "plan"]
