"""Tasks: spaces and their encoding, simulators, rollouts and the budget."""
