"""Where kernels come from: the in-tree ones, libraries, `.cu` files and modules."""
