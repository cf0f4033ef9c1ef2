"""Frozen, typed settings: the flags and config files that ask for them, and their defaults."""
