"""The reference's records as C++ declarations and template arguments."""
