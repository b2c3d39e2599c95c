"""Print the lower bounds that pyproject.toml states, as constraints for pip."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
for requirements in (project["dependencies"], *project["optional-dependencies"].values()):
    for requirement in requirements:
        if bound := re.match(r"([\w.-]+)(?:\[.*\])?>=([\w.]+)", requirement):
            print("==".join(bound.groups()))
