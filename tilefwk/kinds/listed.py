"""A space that is the user's own list of configs, such as a Triton kernel's."""

from abc import abstractmethod

from tilefwk.kinds.template import OpT, Template
from tilefwk.space import TilingFields


class ListedSpace(Template[OpT]):
    @abstractmethod
    def listed(self) -> list[tuple[TilingFields, str | None]]:
        """Every config in the user's order, each with the reason if it is never tried."""
