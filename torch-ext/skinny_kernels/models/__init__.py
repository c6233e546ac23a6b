"""transformers models. transformers itself is imported on use."""
