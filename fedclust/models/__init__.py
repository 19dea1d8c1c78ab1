"""The clustering clients and their networks."""
