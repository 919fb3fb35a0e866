"""From a Spec to source text. Python decides here, and the templates write."""
