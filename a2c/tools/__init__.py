"""The commands other than training, one module each, and what only they need."""
