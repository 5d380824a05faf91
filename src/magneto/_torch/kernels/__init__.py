"""Takes the code that Inductor built out of one process, and loads it in another."""
