"""The learners, over one loop: collect, update, evaluate, log."""
