"""What a run trains on: pairs, their vocabulary and word list, and batches."""
