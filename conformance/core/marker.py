"""How the pytest plugin recognises kernels, without importing anything."""

# On a function: a tuple of the kernels that it claims to be.
KERNELS_ATTRIBUTE = "__bitparity_kernels__"
# On a module: a list of the claims that were made while it was imported.
CLAIMS_ATTRIBUTE = "__bitparity_claims__"
# On a module: a function from pytest's config to kernels. The shipped suite uses it.
SUITE_ATTRIBUTE = "bitparity_kernels"
