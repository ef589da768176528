"""Render the auto-escaping Jinja2 templates in `templates/`. Jinja2 is imported on first use."""

from functools import cache
from typing import TYPE_CHECKING, Any

from lakm_scale.display.escaping import to_printable

if TYPE_CHECKING:
    from jinja2 import Environment


def render_template(template_name: str, **variables: Any) -> str:
    """Render a template of `display/templates`. Every value is escaped unless the template marks it `safe`."""
    return _get_template_environment().get_template(template_name).render(variables)


@cache
def _get_template_environment() -> Environment:
    from jinja2 import Environment, PackageLoader, StrictUndefined
    from markupsafe import Markup

    def escape_value(value: Any) -> Markup:
        if isinstance(value, Markup):
            return value
        # Some notebook front ends ignore MathJax's opt-out classes, but none matches dollar signs across elements.
        return Markup("<span>$</span>").join(to_printable(value).split("$"))

    return Environment(
        loader=PackageLoader("lakm_scale.display"),
        autoescape=True,
        finalize=escape_value,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
