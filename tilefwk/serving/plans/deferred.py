"""The plan of a miss. A caller that runs the stock kernel never needs its bytes."""

from contextvars import copy_context
from copy import copy
from typing import Any

from tilefwk.cache.key import FunctionKey
from tilefwk.cache.launch import LaunchRecord
from tilefwk.kinds.template import Template
from tilefwk.serving.plans.kernel import KernelPlan
from tilefwk.space import Tiling


class DeferredPlan(KernelPlan):
    """Its launch record is built when first read, under the lookup's rule against stalls."""

    def __init__(
        self, template: Template[Any], key: FunctionKey, tiling: Tiling, saved_us: float = 0.0
    ) -> None:
        is_default = tiling == template.default_tiling()
        vars(self).update(
            template=template,
            key=key,
            source="default" if is_default else "neighbor",
            tiling=template.describe(tiling),
            is_default=is_default,
            saved_us=saved_us,
            _chosen=tiling,
            _context=copy_context(),
        )

    @property
    def values(self) -> Tiling:
        chosen: Tiling = vars(self)["_chosen"]
        return chosen

    @property
    def launch(self) -> LaunchRecord:
        own = vars(self)
        if "_launch" not in own:
            scratch = copy(self.template)  # so that a held plan keeps nothing of the working
            own["_launch"] = own["_context"].copy().run(scratch.launch, self.values)
        record: LaunchRecord = own["_launch"]
        return record
