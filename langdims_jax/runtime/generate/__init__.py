"""Text from a decoder, in continuous batches."""
