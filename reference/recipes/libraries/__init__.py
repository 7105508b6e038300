"""The shipped recipes, a module to a library. Each lists its own in `ENTRIES`."""
