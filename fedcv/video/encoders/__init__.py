"""Frozen encoders, and the latents that they make of clips."""
