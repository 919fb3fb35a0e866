"""Tables of cases, and the modules that can run them. From here down nothing imports torch."""
