"""The k-median objectives: how a fitted model predicts, scores and transforms under each metric."""

from functools import partial

from lakm_scale.algorithms.augmented import make_objective
from lakm_scale.algorithms.kmedian.median_refinement import make_cost_accumulator
from lakm_scale.algorithms.method import KMEDIAN
from lakm_scale.kernels.distances.metrics import EUCLIDEAN, MANHATTAN
from lakm_scale.kernels.distances.pairwise import PairwiseDistances

EUCLIDEAN_OBJECTIVE = make_objective(
    family=KMEDIAN,
    metric_name="euclidean",
    metric=EUCLIDEAN,
    distance_factory=partial(PairwiseDistances, take_sqrt=True),
    make_accumulator=partial(make_cost_accumulator, EUCLIDEAN),
)
MANHATTAN_OBJECTIVE = make_objective(
    family=KMEDIAN,
    metric_name="manhattan",
    metric=MANHATTAN,
    distance_factory=partial(PairwiseDistances, is_manhattan=True),
    make_accumulator=partial(make_cost_accumulator, MANHATTAN),
)
