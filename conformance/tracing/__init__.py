"""A torch function as a contract: traced to ATen, and run on intervals."""
