"""`identify`: which recipe, layout or accumulation does a kernel follow?"""
