"""`kgen tune`: time other schedules for a module's products, and store the winners in it.

Only `command` and `ranges` may be imported without the `bench` extra.
"""
