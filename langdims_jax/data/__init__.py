"""Language codes, readers, downloads and the built-in sample."""
