"""What methods measure on a corpus."""
