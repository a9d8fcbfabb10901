"""From cheap data and real samples to a problem that a solver can work on."""
