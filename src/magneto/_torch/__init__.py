"""The adapter: every private name of torch that Magneto uses is reached through this package."""
