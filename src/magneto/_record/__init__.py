"""Runs a call on real values, and writes down what it reads and writes."""
