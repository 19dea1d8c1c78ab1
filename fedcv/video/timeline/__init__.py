"""Events in untrimmed recordings."""
