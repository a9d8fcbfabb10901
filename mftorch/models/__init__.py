"""Q-functions and Gaussian processes."""
