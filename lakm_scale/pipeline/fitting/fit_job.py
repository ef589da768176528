"""The steps before a method runs: validate the request, open the input, and plan.

A dry run (`plan_request`) and a fit (`open_fit`) share `build_fit_request` and `_plan_input`, so the dry run raises
every error that the fit raises before it reads a point.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from copy import replace
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lakm_scale import __version__
from lakm_scale.algorithms.problem import FitProblem
from lakm_scale.dataset.feature_moments import estimate_preprocessing_resources
from lakm_scale.dataset.group_counts import ensure_group_counts
from lakm_scale.dataset.input.descriptor import InputDescriptor, get_explicit_options
from lakm_scale.dataset.input.opened_input import OpenedInput
from lakm_scale.dataset.input.preview import estimate_input_resources, preview_input
from lakm_scale.errors import InputError
from lakm_scale.execution.checkpoint.resume import open_checkpointed_fit
from lakm_scale.execution.checkpoint.serialization import register_record_types
from lakm_scale.execution.context import JobContext
from lakm_scale.execution.memory_advice import advise_memory_limits
from lakm_scale.execution.resources import ResourceEstimate
from lakm_scale.formats.reader import ReadOptions
from lakm_scale.io.atomic_output import translate_disk_full_errors
from lakm_scale.io.locations import Location, LocationLike, resolve_location
from lakm_scale.io.storage.base import compute_digest
from lakm_scale.pipeline.fitting.checkpoint_types import RESULT_TYPES
from lakm_scale.pipeline.fitting.planning import Plan, advise_fit_memory, make_plan
from lakm_scale.pipeline.fitting.problem_setup import ProblemSetup, check_problem, set_up_problem
from lakm_scale.pipeline.initial_centers import list_init_locations
from lakm_scale.pipeline.inputs import (
    ArrayValidator,
    attach_preprocessing,
    describe_inputs,
    get_feature_names,
    measure_preprocessing,
    open_described_input,
    validate_numeric_array,
)
from lakm_scale.pipeline.job_options import JobOptions, open_job_context
from lakm_scale.pipeline.parameters import AugmentedParameters, Parameters
from lakm_scale.pipeline.validation import check_seed
from lakm_scale.store.input_source import JobInputs, classify_inputs
from lakm_scale.store.label_destination import LabelDestination
from lakm_scale.store.path_overlap import check_no_overlap

register_record_types(RESULT_TYPES)


@dataclass(frozen=True, kw_only=True)
class FitRequest:
    """The validated arguments of a fit, with its inputs classified."""

    parameters: Parameters
    inputs: JobInputs
    job: JobOptions
    output: Location | None  # the label array or the model directory
    validate_array: ArrayValidator
    label_consumer: str | None  # see `check_problem`
    # What the job runs after the fit, so that the plan and the advised memory limit cover it.
    estimate_later_stages: Callable[[FitProblem], Iterable[ResourceEstimate]] | None = None


class PreparedFit(NamedTuple):
    """A fit with exact group counts that is ready for its method."""

    setup: ProblemSetup
    destination: LabelDestination | None  # for `open_label_output`


def build_fit_request(
    parameters: Parameters,
    X: Any,
    y: Any,
    sample_weight: Any,
    *,
    job: JobOptions,
    read_options: ReadOptions,
    labels_out: LocationLike | None = None,
    model_out: LocationLike | None = None,
    validate_array: ArrayValidator = validate_numeric_array,
    label_consumer: str | None = None,
) -> FitRequest:
    """Validate the parameters, classify the inputs, and refuse an output that overlaps an input or `init`."""
    parameters.validate()
    if labels_out is not None and model_out is not None:
        raise InputError("Pass labels_out or model_out, not both: a saved model contains its labels.")
    if labels_out is not None and not parameters.writes_labels:
        raise InputError("labels_out needs compute_labels=True.")
    inputs = classify_inputs(X, y if parameters.USES_PREDICTIONS else None, sample_weight, read_options)
    storage_options = read_options.storage_options
    output_path = labels_out if model_out is None else model_out
    output = None if output_path is None else resolve_location(output_path, storage_options)
    if output is not None:
        check_no_overlap([output], inputs.locations, storage_options)
        if isinstance(parameters, AugmentedParameters):
            # A fit may replace the model that it starts from, which is read first and replaced atomically.
            init_locations = list_init_locations(parameters.init)
            check_no_overlap([output], init_locations, storage_options, may_replace=model_out is not None)
    return FitRequest(
        parameters=parameters,
        inputs=inputs,
        job=job,
        output=output,
        validate_array=validate_array,
        label_consumer=label_consumer,
    )


def plan_request(request: FitRequest) -> Plan:
    """Plan a fit from the headers and labels of its input. No point is read and nothing is written."""
    with open_job_context(request.job) as context:
        descriptor = describe_inputs(context, request.inputs, request.job, request.validate_array)
        with _advise_opening_memory(request, context, descriptor):
            return _plan_preview(request, context, descriptor, is_dry_run=True)


@contextmanager
def open_fit(request: FitRequest, destination: LabelDestination | None = None) -> Iterator[PreparedFit]:
    """Start the job of a fit, or resume an interrupted one, and open its input.

    `destination` is the open transaction of `request.output`, if there is one.
    """
    seed = check_seed(request.parameters.random_state)
    with open_job_context(request.job) as context, ExitStack() as stack:
        if destination is not None or _can_checkpoint_in_scratch(request, context):
            fingerprint = _compute_fingerprint(request, seed)
            checkpointed_fit = stack.enter_context(open_checkpointed_fit(context, destination, fingerprint, seed))
            context = checkpointed_fit.context
            destination = checkpointed_fit.destination
            seed = checkpointed_fit.seed
            stack.enter_context(translate_disk_full_errors(context.scratch_dir))
        descriptor = describe_inputs(context, request.inputs, request.job, request.validate_array)
        with _advise_opening_memory(request, context, descriptor):
            if descriptor.needs_copy and descriptor.has_known_length:
                _plan_preview(request, context, descriptor, is_dry_run=False)  # fail before the copy, if at all
            opened_input = open_described_input(context, descriptor)
        rng = np.random.default_rng(seed)
        setup = _set_up(request, context, opened_input, rng)
        _plan_input(request, setup)
        stack.enter_context(advise_fit_memory(setup, request.parameters.writes_labels))
        if (placeholder := setup.opened_input.preprocessing) is not None:
            preprocessing = measure_preprocessing(context, opened_input, request.job, placeholder.standardizes)
            setup = _set_up(request, context, attach_preprocessing(opened_input, preprocessing, request.job), rng)
        setup = setup.with_dataset(ensure_group_counts(context, setup.problem.dataset))
        check_problem(setup, request.label_consumer)  # again, now that the counts are exact
        yield PreparedFit(setup, destination)


def _advise_opening_memory(
    request: FitRequest, context: JobContext, descriptor: InputDescriptor
) -> AbstractContextManager[None]:
    """Make a `MemoryLimitError` from reading the labels or copying the points name a limit for the entire fit."""
    if not descriptor.has_known_length:
        return nullcontext()
    return advise_memory_limits(context, lambda trial: _plan_preview(request, trial, descriptor, is_dry_run=False))


def _can_checkpoint_in_scratch(request: FitRequest, context: JobContext) -> bool:
    """Whether a fit without an output is resumable.

    A fit of centers alone needs no directory that workers can access, and checkpoints must not add that requirement.
    """
    has_fingerprint = bool(request.inputs.points.snapshot.fingerprint)
    return has_fingerprint and (request.parameters.writes_labels or context.executor.shares_memory)


def _compute_fingerprint(request: FitRequest, seed: int | None) -> str:
    """Return the digest that two runs must have in common for one to resume the other."""
    return compute_digest(
        __version__,
        request.parameters.ESTIMATOR_NAME,
        request.parameters.to_json(),
        request.job.on_nonfinite,
        get_explicit_options(request.inputs.options),
        seed,
        request.inputs.points.snapshot.fingerprint,
    )


def _set_up(
    request: FitRequest, context: JobContext, opened_input: OpenedInput, rng: np.random.Generator
) -> ProblemSetup:
    feature_names = get_feature_names(request.inputs, opened_input)
    if request.job.imputes:
        opened_input = replace(opened_input, imputes=True)
    setup = set_up_problem(request.parameters, context, opened_input, feature_names, rng)
    if (estimate_later_stages := request.estimate_later_stages) is None:
        return setup

    def estimate_resources(problem: FitProblem, writes_labels: bool) -> Iterator[ResourceEstimate]:
        yield from setup.method.estimate_resources(problem, writes_labels)
        yield from estimate_later_stages(problem)

    return setup._replace(method=replace(setup.method, estimate_resources=estimate_resources))


def _plan_preview(request: FitRequest, context: JobContext, descriptor: InputDescriptor, is_dry_run: bool) -> Plan:
    """Plan from an input that is not open yet, including the resources that opening it takes."""
    preview = preview_input(context, descriptor, is_dry_run=is_dry_run)
    if preview.has_unknown_labels and not is_dry_run:
        # Assume a single label, which needs the fewest resources, so that no feasible fit is refused.
        preview = replace(preview, labels=np.arange(1), label_counts=np.array([preview.n_rows]))
    setup = _set_up(request, context, preview, np.random.default_rng(0))  # planning draws no random number
    n_groups = setup.problem.dataset.n_groups
    if preview.has_unknown_labels and n_groups:
        counts = np.append(np.full(n_groups, preview.n_rows / n_groups), 0)
        setup = setup.with_dataset(replace(setup.problem.dataset, group_counts=counts, group_weights=counts))
    return _plan_input(request, setup, descriptor)


def _plan_input(request: FitRequest, setup: ProblemSetup, unopened_input: InputDescriptor | None = None) -> Plan:
    check_problem(setup, request.label_consumer)
    context = setup.problem.context
    opening_stages = (
        [] if unopened_input is None else list(estimate_input_resources(context, unopened_input, setup.opened_input))
    )
    if setup.opened_input.preprocessing is not None:
        opening_stages.append(estimate_preprocessing_resources(setup.problem.dataset))
    return make_plan(setup, opening_stages, request.parameters.writes_labels, request.output)
