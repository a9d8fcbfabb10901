"""Bayesian models of tasks with discrete states."""
