"""DeepGEMM, through its Python API."""
