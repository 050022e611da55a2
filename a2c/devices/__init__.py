"""The processors that a run computes on, and how to get the most from each."""
