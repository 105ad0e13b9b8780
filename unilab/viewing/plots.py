"""The viewer's plots: a line for each figure, on a scale of its own, so that a rare large one hides no other."""

import html
from collections import deque
from collections.abc import Sequence

import numpy as np
import viser

_SECONDS, _MOST_STEPS = 5.0, 500
_HEIGHT = 100  # of a line's own coordinates


class Plots:
    """The last few seconds of some named figures, of every env.

    Attributes:
        steps: Each is (figures, num_envs).
    """

    def __init__(self, gui: viser.GuiApi, title: str, dt: float) -> None:
        self._length = max(2, min(round(_SECONDS / dt), _MOST_STEPS))
        with gui.add_folder(f"{title}, last {self._length * dt:.2g} s", visible=False) as self._folder:
            self._table = gui.add_html("")
        self.steps: deque[np.ndarray] = deque(maxlen=self._length)
        self.names: list[str] = []

    def add(self, names: Sequence[str], values: np.ndarray) -> None:
        self.names = list(names)
        self.steps.append(values)

    def draw(self, env: int) -> None:
        self._folder.visible = bool(self.names)
        lines = np.nan_to_num([x[:, env] for x in self.steps]).T
        rows = "".join(self._row(name, line) for name, line in zip(self.names, lines, strict=False))
        self._table.content = f'<table class="unilab-plots">{rows}</table>'

    def _row(self, name: str, line: np.ndarray) -> str:
        """Its name and its latest value, the line, and the ends of its scale, which always has zero."""
        low, high = min(line.min(), 0.0), max(line.max(), 0.0)
        zero, *heights = _HEIGHT * (high - np.r_[0, line]) / (high - low or 1)
        points = " ".join(f"{x},{y:.0f}" for x, y in enumerate(heights, self._length - len(line)))
        shapes = f'<path d="M0 {zero:.0f}H{self._length}"/><polyline points="{points}"/>'
        picture = f'<svg viewBox="0 0 {self._length} {_HEIGHT}" preserveAspectRatio="none">{shapes}</svg>'
        label = f"{html.escape(name)}<br><b>{_number(line[-1])}</b>"
        return f"<tr><td>{label}</td><td>{picture}</td><td>{_number(high)}<br>{_number(low)}</td></tr>"


def _number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e6 else f"{value + 0.0:.3g}"
