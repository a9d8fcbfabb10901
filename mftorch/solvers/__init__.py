"""From a world or from samples to a policy."""
