"""Fine-tuning mT5 in stages for a low-resource language (Toma, Karimata and Okazaki)."""
