"""Policies as files that run without mftorch."""
