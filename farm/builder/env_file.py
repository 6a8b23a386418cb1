"""The variables of `--env-file-path`. They are in no key, as a hash would let anyone test a guess."""

import re
from pathlib import Path

from farm.errors import BadInput
from farm.util.text import read_text


def read_env_file(path: Path) -> dict[str, str]:
    variables = {}
    for number, line in enumerate(read_text(path, limit=1 << 20).split("\n"), 1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        match = re.fullmatch(r"\s*(?:export\s+)?([A-Za-z_]\w*)\s*=\s*(.*?)\s*", line)
        if not match:
            # The line is not shown, as it may hold a token.
            raise BadInput(f"{path}:{number}: expected NAME=VALUE.")
        quoted = re.fullmatch(r"""(["'])(.*?)\1(?:\s+#.*)?""", match[2])
        variables[match[1]] = quoted[2] if quoted else re.sub(r"\s+#.*", "", match[2])
    return variables
