"""`muster.State`: snapshots and checkpoints for the objects of a training script."""
