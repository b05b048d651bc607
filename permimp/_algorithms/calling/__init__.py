"""The algorithms that call the model, and so work for any model."""
