"""`identify`, `export` and `verify`, `probe` and `bench`."""
