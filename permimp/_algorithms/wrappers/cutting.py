"""Where to cut a Pipeline or a selector, and which algorithm serves that cut.

Known first steps are cut off without experiments. If an unknown step comes next, the rest of the
Pipeline comes here again, and is then traced by experiment.
"""

from permimp._algorithms.base import Algorithm, OutputRequest, Unknown
from permimp._algorithms.wrappers.mixed import PartlyMixed
from permimp._algorithms.wrappers.pipeline import Choose, Piped
from permimp._models.composites import cut_forwarder
from permimp._models.experiments import rows_to_trace, trace_by_experiment
from permimp._models.pipelines import checked_cut
from permimp._models.tracing import count_steps_to_trace
from permimp._models.wrappers import chain, flatten, is_pipeline
from permimp._utils.errors import Declined

# The job must have this many predictions for each row that the experiments would transform.
_WORTH_TRACING = 3


def pipeline(request: OutputRequest, choose: Choose, *, at_any_size: bool = False) -> Algorithm:
    """Return the algorithm for a Pipeline. ``choose`` picks one for the steps that are left."""
    model = request.model.core
    if not is_pipeline(model):
        raise Unknown("the model is not a Pipeline")
    request.check_outputs_suffice()
    cut = checked_cut(model, request.table)
    if cut.steps or not is_pipeline(cut.rest):
        return Piped(request, cut, choose)
    return _traced_by_experiment(request, choose, at_any_size or request.insisted)


def _traced_by_experiment(request: OutputRequest, choose: Choose, at_any_size: bool) -> Algorithm:
    steps = flatten(request.model.core)
    problem = f"its first step, {type(steps[0]).__name__}, may mix columns"
    n_traced = count_steps_to_trace(steps[:-1])
    if not n_traced:
        raise Declined(problem)
    if not at_any_size and request.n_predictions < _WORTH_TRACING * rows_to_trace(request.table):
        raise Declined(f"{problem}, and the job is too small to repay tracing it")

    traced = steps[:n_traced]
    names = ", ".join(type(step).__name__ for step in traced)
    try:
        cut = trace_by_experiment(traced, chain(steps[n_traced:]), request.table)
    except Declined as reason:
        raise Declined(f"its first steps ({names}) cannot be traced: {reason}") from reason

    note = f"The Pipeline's steps ({names}) were traced by experiment."
    algorithm: Algorithm
    if len(cut.feeders):
        algorithm = PartlyMixed(request, cut, choose)
        note += f" They mix {len(cut.feeders)} of their {request.table.n_columns} columns."
    else:
        algorithm = Piped(request, cut, choose)
    algorithm.notes = [note, *algorithm.notes]
    return algorithm


def selector(request: OutputRequest, choose: Choose) -> Algorithm:
    """Return the algorithm for a selector that predicts with a model of its own."""
    request.check_outputs_suffice()
    algorithm = Piped(request, cut_forwarder(request.model.core, request.table), choose)
    algorithm.name = f"composite({algorithm.inner.name})"
    return algorithm
