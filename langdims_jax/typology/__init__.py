"""How typological features show in sentence vectors (Hirano, Kamigaito and Watanabe)."""
