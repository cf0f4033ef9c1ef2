"""Labelled data: its columns, its labels, and its splits."""
