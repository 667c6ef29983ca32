"""Builds tilefwk-runtime from the source and the pyproject.toml of the full distribution."""

from pathlib import Path

import tomli
from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface
from packaging.requirements import Requirement

HERE = Path(__file__).resolve().parent
IN_SDIST = "source"  # an sdist has no parent folder, so it carries a copy
ROOT = HERE / IN_SDIST if (HERE / "PKG-INFO").exists() else HERE.parent
FULL = tomli.loads((ROOT / "pyproject.toml").read_text("utf-8"))


class Metadata(MetadataHookInterface):
    def update(self, metadata):
        full, without = FULL["project"], self.config["without"]
        extras = full["optional-dependencies"].items()
        metadata |= {name: full[name] for name in ("version", "scripts", "entry-points")}
        metadata["readme"] = {
            "content-type": "text/markdown",
            "text": (ROOT / full["readme"]).read_text("utf-8"),
        }
        metadata["dependencies"] = [
            each for each in full["dependencies"] if Requirement(each).name not in without
        ]
        metadata["optional-dependencies"] = {
            name: needs for name, needs in extras if name not in self.config["without-extras"]
        }


class Files(BuildHookInterface):
    def initialize(self, version, build_data):
        without, included = self.config["without"], build_data["force_include"]
        installed = {
            path: Path(*package.split("."), path.relative_to(ROOT / folder))
            for package, folder in FULL["tool"]["setuptools"]["package-dir"].items()
            for path in (ROOT / folder).rglob("*")
            if path.is_file() and "__pycache__" not in path.parts
        }
        kept = [path for path, to in installed.items() if not any(map(to.is_relative_to, without))]
        if self.target_name == "sdist":
            kept += [ROOT / "pyproject.toml", ROOT / FULL["project"]["readme"]]
            included |= {str(path): str(IN_SDIST / path.relative_to(ROOT)) for path in kept}
        else:
            included |= {str(path): str(installed[path]) for path in kept}
            included |= {str(HERE / f"{Path(each).name}.py"): f"{each}.py" for each in without}
