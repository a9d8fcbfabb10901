"""Policies, and models of systems."""
