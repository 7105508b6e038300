"""`quantize/` and `dequantize/`: values to codes and scales under a recipe, and back."""
