"""`kgen tune`: time other schedules for a module's products, and store the winners in it."""
