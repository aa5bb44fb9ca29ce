"""A report as one HTML page, which loads nothing."""

import json
from pathlib import Path
from typing import Any

from fxquant.report.terminal import summary_lines


def render(report: dict[str, Any]) -> str:
    data = json.dumps(report | {"lines": summary_lines(report["summary"])})
    # Escaped so that no name can end the script element. The page sets text, never markup.
    data = data.replace("<", "\\u003c").replace("&", "\\u0026")
    return Path(__file__).with_name("page.html").read_text("utf-8").replace("__REPORT__", data)
