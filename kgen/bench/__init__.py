"""`kgen bench`: check a generated module's results, then time it against torch.

Only `cases`, `sheet`, `jobs`, `options`, `machine` and `command` may be imported without the
`bench` extra.
"""
