"""The ops: a file per family, with its signature, checks, PyTorch reference and registration."""
