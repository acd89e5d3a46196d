"""`muster.Client`: jobs from Python."""
