"""Many clients trained as one tensor."""
