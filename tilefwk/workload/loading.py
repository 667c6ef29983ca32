"""Tell the input formats apart by their content."""

import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path

from tilefwk.errors import InputError, located
from tilefwk.limits import MAX_LINE_CHARACTERS, MAX_OPS, MAX_WORKLOAD_BYTES
from tilefwk.workload.batch_log import is_batch_log, read_batch_log
from tilefwk.workload.document import Section, parse_document
from tilefwk.workload.fields import too_many_ops
from tilefwk.workload.model.architecture import is_model_config
from tilefwk.workload.model.reader import read_model
from tilefwk.workload.model.serving_shape import ServingShape
from tilefwk.workload.profile.columns import find_header
from tilefwk.workload.profile.folder import profile_in
from tilefwk.workload.profile.reader import read_profile
from tilefwk.workload.record import Workload
from tilefwk.workload.text import TextFile, text_file
from tilefwk.workload.workload_file import read_workload_file

logger = logging.getLogger(__name__)

_INPUTS = (
    "give a workload (`soc` and `ops`), a profiler's kernel_details.csv or op_summary.csv, "
    "a model's config.json or a JSON-lines log"
)


def load(
    path: str | os.PathLike[str],
    soc: str | None = None,
    *,
    kv_lens: Sequence[int] | str | None = None,
) -> Workload:
    """Read a workload file, a profile or its folder, a model's config or a log of batches.

    `soc` overrides the file's chip. `kv_lens` gives the KV lengths that a profile does not record.
    """
    path = Path(path)
    with located(file=str(path)):
        if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
            path = profile_in(path)
    with located(file=str(path)):
        file = text_file(path)
        head = file.read(MAX_LINE_CHARACTERS)
        if header := find_header(head):
            return read_profile(file, header, soc, kv_lens)
        if kv_lens is not None:
            logger.warning("%s is not a profile, so --kv-lens has no effect", path)
        if is_batch_log(head):
            return read_batch_log(file, soc)
        document = _document(file)
        if is_model_config(document):
            return read_model(document, path, soc, ServingShape())
        return read_workload_file(document, path, soc)


def workload_from_model(
    path: str | os.PathLike[str], soc: str | None, serving: ServingShape
) -> Workload:
    """The prefill and decode kernels that one chip runs for a Hugging Face config.json."""
    path = Path(path)
    with located(file=str(path)):
        file = text_file(path)
        head = file.read(MAX_LINE_CHARACTERS)
        document = None if find_header(head) or is_batch_log(head) else _document(file)
        if document is None or not is_model_config(document):
            fix = "parallel sizes, W8A8, batch sizes and context lengths apply only to one"
            raise InputError("this is not a model's config.json", fix)
        return read_model(document, path, soc, serving)


def _document(file: TextFile) -> Section:
    file.require_at_most(MAX_WORKLOAD_BYTES)
    text = file.read()
    # Parsing that many ops only to refuse them would take several seconds.
    if len(re.findall(r"kind[\"']? ?:", text)) > MAX_OPS:
        raise too_many_ops()
    document = parse_document(text)
    if document is None:
        raise InputError("the file is empty", _INPUTS)
    if not isinstance(document, Section):
        raise InputError("the file is in no format that tilefwk reads", _INPUTS)
    return document
