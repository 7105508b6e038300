"""TransformerEngine, through its PyTorch API and the extension under it."""
