"""Running sums that reduce blocks of outputs without keeping them."""
