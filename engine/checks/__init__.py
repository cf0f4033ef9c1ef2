"""Checks of the fast path against a plain one, for the doctor and for the start of a GPU run."""
