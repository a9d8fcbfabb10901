"""Where a solver plays: many episodes of a simulator or a model, side by side."""
