"""One learner: its settings, the collector of rollouts, and the update."""
