"""What a policy is worth, and whether one method beats another."""
