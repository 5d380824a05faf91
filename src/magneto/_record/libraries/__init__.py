"""Entries of the registry for other libraries. Each is loaded only once the program imports it."""
