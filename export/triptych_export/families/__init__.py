"""Opening a checkpoint of each family."""
