"""`unilab tune`: a faster variant of a model that behaves like it."""
