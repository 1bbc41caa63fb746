"""Hidden states and sentence vectors, from decoders and encoders."""
