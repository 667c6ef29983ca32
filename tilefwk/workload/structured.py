"""The inputs written in YAML or JSON: workload files, model configs and logs of batches."""

import re
from typing import TYPE_CHECKING

from tilefwk.base.errors import InputError
from tilefwk.base.limits import MAX_LINE_CHARACTERS, MAX_OPS, MAX_WORKLOAD_BYTES
from tilefwk.workload.batch_log import is_batch_log, read_batch_log
from tilefwk.workload.document import Section, parse_document
from tilefwk.workload.fields import too_many_ops
from tilefwk.workload.profile.columns import find_header
from tilefwk.workload.record import Workload
from tilefwk.workload.text import TextFile
from tilefwk.workload.workload_file import read_workload_file

if TYPE_CHECKING:
    from tilefwk.workload.model.serving_shape import ServingShape

_INPUTS = (
    "give a workload (`soc` and `ops`), a profiler's CSV or SQLite file, "
    "a model's config.json or a JSON-lines log, and save it as UTF-8"
)


def read_structured(file: TextFile, head: str, soc: str | None) -> Workload:
    if is_batch_log(head):
        return read_batch_log(file, soc)
    document = _document(file)
    model = None if "ops" in document else _model(document, file, soc, None)
    return model or read_workload_file(document, file.path, soc)


def read_model_config(file: TextFile, soc: str | None, serving: "ServingShape") -> Workload:
    head = file.read(MAX_LINE_CHARACTERS)
    is_document = not (find_header(head) or is_batch_log(head))
    if is_document and (model := _model(_document(file), file, soc, serving)):
        return model
    fix = "parallel sizes, W8A8, batch sizes and context lengths apply only to one"
    raise InputError("this is not a model's config.json", fix)


def _model(
    document: Section, file: TextFile, soc: str | None, serving: "ServingShape | None"
) -> Workload | None:
    """Read a model's config; return None for any other document."""
    from tilefwk.workload.model.config import is_model_config
    from tilefwk.workload.model.reader import read_model
    from tilefwk.workload.model.serving_shape import ServingShape

    if not is_model_config(document):
        return None
    return read_model(document, file.path, soc, serving or ServingShape())


def _document(file: TextFile) -> Section:
    file.require_at_most(MAX_WORKLOAD_BYTES)
    text = file.read()
    # Parsing that many ops only to refuse them would take several seconds.
    if max(len(re.findall(r"kind[\"']? ?:", text)), text.count("<<:")) > MAX_OPS:
        raise too_many_ops()
    document = parse_document(text)
    if document is None:
        raise InputError("the file is empty", _INPUTS)
    if not isinstance(document, Section):
        raise InputError("the file is in no format that tilefwk reads", _INPUTS)
    return document
