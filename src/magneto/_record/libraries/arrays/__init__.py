"""NumPy. An array lives on the host, where NumPy itself computes it, or in a graph tensor."""
