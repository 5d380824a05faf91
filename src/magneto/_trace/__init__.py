"""Traces as plain data, and the Python source that replays them."""
