"""T5, mT5 and Flan-T5."""
