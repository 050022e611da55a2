"""Settings: what they are, how they are read, and how their layers combine."""
