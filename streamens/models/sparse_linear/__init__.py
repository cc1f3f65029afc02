"""A linear model over hashed categories, binned numbers and pairs of them."""
