"""Table formats, each read into rows of cells."""
