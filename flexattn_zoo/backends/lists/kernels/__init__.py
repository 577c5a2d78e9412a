"""The Triton code. Only `launching` imports it, since a machine may have no Triton.

Arguments in capitals are compiled in. Those that are functions come from `formulas`.
"""
