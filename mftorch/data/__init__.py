"""Transitions, and reading and writing them."""
