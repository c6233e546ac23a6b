"""The `skinny-kernels` command. It is not part of what the Hub ships."""
