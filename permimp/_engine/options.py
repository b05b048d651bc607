"""The arguments that say how to shuffle."""

from dataclasses import dataclass
from typing import Any

from permimp._algorithms import ALGORITHMS
from permimp._scoring.binding import may_be_row_mean
from permimp._scoring.scorers import Scorer
from permimp._utils.checks import check_choice, check_count, check_size
from permimp.samplers import _Sampler


@dataclass(frozen=True)
class ShuffleOptions:
    """The arguments of ``permutation_importance`` that say how to shuffle."""

    n_repeats: Any = 5
    max_samples: Any = 1.0
    sampler: Any = None
    intervals: Any = "auto"
    per_row: bool = False
    algorithm: str = "auto"
    n_measurements: float = 1  # in the caller's whole job; a large job may use the compiler
    check_shuffle: bool = True  # False once a real shuffle has confirmed a measurement like this

    def __post_init__(self) -> None:
        check_count("n_repeats", self.n_repeats, also=["exact"])
        check_choice("intervals", self.intervals, ("auto", True, False))
        check_choice("per_row", self.per_row, (True, False))
        check_choice("algorithm", self.algorithm, ALGORITHMS)
        if not isinstance(self.sampler, _Sampler | None):
            raise TypeError(
                "sampler must be None, or one of Shuffle(), Within(labels), Blocks(length) and "
                f"Conditional() from permimp.samplers; got {self.sampler!r}."
            )
        if not isinstance(self.intervals, str):  # such as np.True_
            object.__setattr__(self, "intervals", bool(self.intervals))

    @property
    def exact(self) -> bool:
        return isinstance(self.n_repeats, str)

    def check(self, scorers: list[Scorer], n_groups: int, n_rows: int) -> None:
        """Refuse what can be refused without a model."""
        check_size("n_repeats", n_groups, 1 if self.exact else self.n_repeats)
        if self.per_row:
            check_size("max_samples, or drop per_row", n_rows, n_groups)
        for scorer in scorers:
            self.check_row_mean(scorer.name, may_be_row_mean(scorer))

    def check_row_mean(self, name: str, is_row_mean: bool) -> None:
        if (self.exact or self.per_row) and not is_row_mean:
            request = 'n_repeats="exact"' if self.exact else "per_row=True"
            cure = "give n_repeats a count" if self.exact else "drop per_row"
            raise ValueError(
                f"{request} needs a metric that is a mean of per-row losses, such as accuracy, "
                f"neg_log_loss, r2 or neg_mean_squared_error, and {name!r} is not one. Choose "
                f"such a metric, or {cure}."
            )
