"""Runs, and what they write."""
