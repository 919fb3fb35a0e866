"""The Jinja templates, one for each part of a generated module."""
