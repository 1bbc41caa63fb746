"""Language identification and translation scores. Nothing here needs a model."""
