"""Costs on scikit-learn's digits from Tables 4 and 9 of "New Algorithms for the Learning-Augmented k-means Problem"."""

METHODS = ("k-means++", "ergun", "det", "fast-sampling", "fast-filtering", "fast-estimation")

# (k, alpha): the reference cost, then the cost of each of METHODS. The paper calls the data MNIST.
COSTS_BY_ALPHA = {
    (20, 0.1): (9.6032e5, 1.5445e6, 9.9174e5, 9.7566e5, 9.6471e5, 9.6640e5, 9.7553e5),
    (20, 0.2): (9.6177e5, 1.5475e6, 1.0201e6, 1.0036e6, 9.9901e5, 9.7548e5, 1.0093e6),
    (20, 0.3): (9.5226e5, 1.5551e6, 1.0656e6, 1.0411e6, 1.0713e6, 9.9369e5, 1.0595e6),
    (20, 0.4): (9.6728e5, 1.5541e6, 1.1859e6, 1.1454e6, 1.1379e6, 1.0633e6, 1.1736e6),
    (20, 0.5): (9.4992e5, 1.5464e6, 1.2969e6, 1.2417e6, 1.2578e6, 1.1622e6, 1.2844e6),
}
COSTS_BY_K = {
    (10, 0.2): (1.1695e6, 1.9717e6, 1.2304e6, 1.2186e6, 1.2201e6, 1.1894e6, 1.2209e6),
    (20, 0.2): (9.5547e5, 1.5669e6, 1.0119e6, 9.9410e5, 9.9914e5, 9.6684e5, 1.0011e6),
    (30, 0.2): (8.5000e5, 1.3399e6, None, 8.8892e5, 8.9789e5, 8.6468e5, 8.9725e5),  # misprinted as 0.9804e5
    (40, 0.2): (7.7018e5, 1.2120e6, 8.3789e5, 8.1200e5, 8.2700e5, 7.8453e5, 8.2322e5),
    (50, 0.2): (7.2273e5, 1.1248e6, 7.9776e5, 7.6429e5, 7.7443e5, 7.4142e5, 7.7657e5),
}


def get_cost_ratio(sweep: str, n_clusters: int, alpha: float, method: str) -> float | None:
    """Return the published cost divided by the published reference cost, or None if the paper has no such value.

    Parameters
    ----------
    sweep : {"alpha", "k"}
        The parameter that the table varies.
    n_clusters, alpha, method
        The table entry.
    """
    table_row = (COSTS_BY_ALPHA if sweep == "alpha" else COSTS_BY_K).get((n_clusters, alpha))
    if table_row is None or method not in METHODS:
        return None
    reference_cost, *method_costs = table_row
    cost = method_costs[METHODS.index(method)]
    return None if cost is None else cost / reference_cost
