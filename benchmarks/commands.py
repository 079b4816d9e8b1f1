"""Run a command of `mentored` in this process."""

import io
import json
import sys
from contextlib import redirect_stdout
from typing import Any

from mentored import cli


def as_json(*arguments: object) -> Any:
    with redirect_stdout(io.StringIO()) as output:
        if status := cli.main([*map(str, arguments), "--json"]):
            sys.exit(status)
    return json.loads(output.getvalue())
