"""Processes that do slow work for this one. They start on demand and never outlive it."""
