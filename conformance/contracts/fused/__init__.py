"""The `fused/<op>` contracts."""
