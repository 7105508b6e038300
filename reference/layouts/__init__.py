"""Memory layouts as data, and packing into them."""
