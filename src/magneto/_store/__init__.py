"""The disk cache: its folder, what is kept there, and packs of it."""
