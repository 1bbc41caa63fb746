"""From a Hub id or a folder to configs, weights and tokenizers."""
