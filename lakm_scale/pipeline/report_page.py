"""Validate, render and write the self-contained HTML page of a fit or of a label correction."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lakm_scale import __version__
from lakm_scale.display.html import render_html_table
from lakm_scale.display.templating import render_template
from lakm_scale.errors import InputError
from lakm_scale.io.atomic_output import check_replaceable, open_output_transaction, stage_output
from lakm_scale.io.locations import Location, LocationLike, resolve_location, write_atomically
from lakm_scale.pipeline.report import HTML_REPORT_PREFIX, is_html_report
from lakm_scale.store.path_overlap import check_no_overlap

_OUTPUT_KIND = "report page"


def resolve_report_location(path: LocationLike, storage_options: dict[str, Any] | None) -> Location:
    if not (location := resolve_location(path, storage_options)).name.lower().endswith((".html", ".htm")):
        raise InputError(f"The name of a report page must end in .html, got {location.name!r}.")
    return location


def check_page_replaceable(location: Location, overwrite: bool) -> None:
    check_replaceable(location, _OUTPUT_KIND, is_html_report, overwrite)


def check_page_writable(location: Location) -> None:
    """Raise, before a job does its work, the error that writing to `location` would raise after it."""
    with open_output_transaction(location, _OUTPUT_KIND):
        pass


def prepare_page_output(
    path: LocationLike | None, other_paths: list[Any], storage_options: dict[str, Any] | None, overwrite: bool
) -> Location | None:
    """Return the validated location of an optional page, which may overlap none of the job's `other_paths`."""
    if path is None:
        return None
    location = resolve_report_location(path, storage_options)
    check_no_overlap([location], other_paths, storage_options)
    check_page_replaceable(location, overwrite)
    check_page_writable(location)
    return location


def write_page(location: Location, render: Callable[[], bytes], overwrite: bool) -> None:
    """Write the result of `render`, which is called only if `location` may be replaced."""
    with stage_output(location, _OUTPUT_KIND, is_html_report, overwrite) as temporary_path:
        write_atomically(temporary_path, render())


def render_page(template_name: str, *, phases: Sequence[Mapping[str, Any]], **variables: Any) -> bytes:
    """Render a template that extends page.html, as UTF-8. `phases` is that entry of the job's report."""
    rows = [
        [phase["name"], f"{phase['seconds']:.2f}", phase["passes"], f"{phase['bytes_read'] / 1e6:,.1f}"]
        for phase in phases
    ]
    seconds = [phase["seconds"] for phase in phases]
    phase_table_html = render_html_table(["phase", "seconds", "passes", "MB read"], rows, seconds)
    page = render_template(template_name, phase_table_html=phase_table_html, version=__version__, **variables)
    return HTML_REPORT_PREFIX + page.encode()
