"""The operations. Each folder has its contracts, their cases and their suspects."""
