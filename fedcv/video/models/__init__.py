"""The clients for actions and re-identification, and their networks."""
