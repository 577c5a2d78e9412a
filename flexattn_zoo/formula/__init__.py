"""What a variant's function computes for one (query, key) pair, as a small graph.

Users' functions are traced once into an `Expr`. Everything after that (planning, sharding,
kernels, caches) rewrites or evaluates expressions and never calls the function again.
"""
