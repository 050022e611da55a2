"""Console and arcade games, on stable-retro."""
