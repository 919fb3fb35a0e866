"""The code that generated files hold, as plain Python. It imports nothing else of kgen.

kgen/codegen/link.py copies each top-level definition that a file reaches, with the
comments above it. So a top-level name starts with an underscore and is unique in this
package, and a file's docstring becomes the heading of its part in the output.
"""
