"""The training loop, and what it reads and writes in the run's folder."""
