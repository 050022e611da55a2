"""Environments for the trainer. Workers import this package, so it never imports torch."""
