"""The policy's network: an encoder, then a core, then a policy head and a value head."""
