"""Lists the odd scripts, without running them."""

import re
from pathlib import Path

SCRIPTS = {
    name: file
    for file in (
        Path(__file__).with_name(f"{each}.py") for each in ("process", "tools", "collectives")
    )
    for name in re.findall(r"(?m)^def ([a-z]\w+)\(\)", file.read_text())
}
