"""The engine of the precompile shims. Start from shim.py, which uses all the rest.

`kgen emit --name` refuses each name that a shim binds, and a name that a release
allowed must stay allowed. So take a new name from the standard library by `import x`,
and never by `from x import y`.
"""
