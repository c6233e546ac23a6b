"""`check` and `tune`, and what they share with the benchmark."""
