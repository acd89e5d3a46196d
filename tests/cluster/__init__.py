"""Tests with real processes, and the harness that starts them. `cluster.Cluster` is the way in."""
