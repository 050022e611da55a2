"""Experiments of many runs: training a grid of settings, and comparing the results."""

# What a figure's horizontal axis can be, and what its band can shade.
X_AXES = ("steps", "time")
BANDS = ("interval", "range")
