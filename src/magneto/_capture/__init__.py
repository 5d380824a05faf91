"""`magneto.capture`: a recording as a GraphModule that takes the same arguments."""
