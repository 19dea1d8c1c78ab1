"""Sites, partitioners, loaders and tables."""
