"""Finding people in footage, and following them from frame to frame."""
