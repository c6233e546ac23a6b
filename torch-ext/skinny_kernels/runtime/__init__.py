"""From a tensor's device to a launched binary."""
