"""Training and evaluation. PyTorch is imported only here, and only for the `network` method."""
