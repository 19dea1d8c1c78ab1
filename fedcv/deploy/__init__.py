"""Federations of real sites, on Flower's deployment runtime. ``fedcv serve`` and ``fedcv join`` are its interface."""
