"""From a list of clips to a federation: splits, clients and batches."""
