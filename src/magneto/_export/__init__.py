"""Records one call as a graph that stands alone, and makes a `torch.export` program of it."""
