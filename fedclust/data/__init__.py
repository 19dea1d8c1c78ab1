"""From tables and arrays to a federation of multi-view and single-view clients."""
