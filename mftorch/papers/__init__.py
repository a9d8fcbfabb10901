"""Both papers' own learners, their options and their figures. Nothing below `experiments` imports them."""
