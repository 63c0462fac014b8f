"""The checks, each a pure function from evidence to findings."""
