"""Arrays, errors and the grades of evidence, which every other folder uses."""
