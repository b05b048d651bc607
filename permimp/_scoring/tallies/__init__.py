"""Running sums that reduce blocks of outputs without keeping them."""

from permimp._scoring.tallies.scores import tally_for

__all__ = ["tally_for"]
