"""A mixture of experts: `route` chooses them, and `experts` takes rows through them."""
