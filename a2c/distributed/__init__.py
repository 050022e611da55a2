"""Several ranks that train one agent, and the one-process stand-in for them."""
