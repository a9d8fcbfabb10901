"""Gaussian processes, and the models of steps that are made of them."""
