"""What the method and the measures ask of the run that calls them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from ...kinds import Kind
from ..base.settings import Settings
from ..base.store import Store
from .study import StudyData


class Context(Protocol):
    settings: Settings
    kind: Kind
    store: Store
    data_dir: Path | None

    @property
    def data(self) -> StudyData: ...

    def cached(self, name: str, function: Callable[..., Any], *args: Any) -> Any: ...

    def evaluator(self, model: Any, layer: int) -> Any: ...
