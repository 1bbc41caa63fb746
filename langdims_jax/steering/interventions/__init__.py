"""A researcher's own edits: what they are, their tables on a device, and their files."""
