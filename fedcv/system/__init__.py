"""The process that fedcv runs in: its console, its devices and its allocator."""
