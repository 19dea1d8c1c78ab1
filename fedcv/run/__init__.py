"""A run's life: its options, its set-up, its rounds and its results."""
