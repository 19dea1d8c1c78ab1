"""What is kept on disk: run folders, checkpoints, model files and client state."""
