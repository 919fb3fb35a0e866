"""How a shim calls each family of ops. kgen/codegen/shim.py picks a module's."""
