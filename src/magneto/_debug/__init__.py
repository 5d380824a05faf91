"""Verification, scripts that reproduce a backend's failure, and debug folders for our own."""
