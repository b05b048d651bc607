"""From a model's outputs to drops in score."""
