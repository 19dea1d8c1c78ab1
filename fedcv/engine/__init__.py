"""The round loop. It knows no task and no algorithm."""
