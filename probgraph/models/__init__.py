"""What is assumed: distributions, Pyro models and their hand-written guides."""
