from permimp._scoring.tallies.scores import RowTally

__all__ = ["RowTally"]
