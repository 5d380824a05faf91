"""What `magneto.passes` offers."""
