"""The time to plot a saved model of a large store."""

import argparse
import io
import tempfile
from collections.abc import Callable
from pathlib import Path

import data
from harness import parse_count
from timing import measure_min_seconds, time_call

from lakm_scale import LearningAugmentedKMeans, Plots


def render_plot(make_figure: Callable) -> None:
    make_figure().savefig(io.BytesIO())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=parse_count, nargs="?", default=10**8)
    store = data.build_store(parser.parse_args().rows)
    with tempfile.TemporaryDirectory() as directory:
        model_directory = Path(directory, "model")
        LearningAugmentedKMeans(compute_labels=False, random_state=0).fit(store).save(model_directory)
        seconds = measure_min_seconds(render_plot, lambda: Plots(model_directory).agreement())
        print(f"Load the model, draw the sample and render the first plot: {seconds:.2f} s")
        plots = Plots(model_directory)
        for method in (plots.alphas, plots.sizes, plots.agreement, plots.projection, plots.neighbours, plots.window):
            print(f"{method.__name__}: {measure_min_seconds(render_plot, method):.2f} s")
        seconds = time_call(lambda: Plots(model_directory).save(Path(directory, "report.html"))).seconds
        print(f"Load the model, draw the sample and write the HTML report: {seconds:.2f} s")


if __name__ == "__main__":
    main()
