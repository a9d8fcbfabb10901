"""Q-functions and actors: networks, tables and trees."""
