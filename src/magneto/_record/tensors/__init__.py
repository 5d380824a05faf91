"""Records tensor operations as a graph, along with the modes that they run under."""
