"""ActorCritic = encoder -> core -> heads."""
