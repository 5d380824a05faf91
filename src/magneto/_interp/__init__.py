"""A Python interpreter that is generic over its values and knows nothing of PyTorch."""
