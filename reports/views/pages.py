"""What every HTML page shares: `templates/base.html`, and the escaping of users' text."""

import base64
import hashlib
from functools import cache
from importlib import resources
from typing import Any
from urllib.parse import quote

import jinja2
from markupsafe import Markup

from bitparity.reports.views.text import printable


def render_page(template: str, script: str | None = None, **context: Any) -> str:
    """`template` extends base.html. `script` is the one file in templates/ that the page may run.

    The script holds no data, so nothing of a user's is ever parsed as code.
    """
    source = resources.files("bitparity.reports.views").joinpath(f"templates/{script}")
    code = source.read_text(encoding="utf-8") if script else ""
    digest = base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()
    page = _environment().get_template(template)
    return page.render(script=Markup(code), script_digest=digest, **context)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("bitparity.reports.views"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: value if isinstance(value, Markup) else printable(str(value)),
    )
    environment.filters["link"] = lambda anchor: f"#{quote(printable(anchor), safe='/:+')}"
    environment.filters["thousands"] = "{:,}".format
    return environment
