"""`nvs methods`"""

import nvs
from nvs_cli import options
from nvs_cli.outcome import conclude, working
from nvs_cli.text import table


def methods(as_json: options.Json = False) -> None:
    """List the methods that `nvs train --method` takes."""
    with working(as_json):
        result = nvs.methods()
    rows = [{"method": each.name, "what it is": each.purpose} for each in result.methods]
    conclude(result, as_json, table(rows), ["nvs train --method NAME"])
