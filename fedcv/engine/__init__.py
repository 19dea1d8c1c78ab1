"""The rounds of a federation. This folder has the contracts between its two sides, and knows no task or algorithm."""
