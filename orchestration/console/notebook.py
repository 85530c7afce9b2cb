"""Progress and results in a notebook's cell."""

import html
import time
from typing import Any

from orchestration.console import text
from orchestration.console.progress import Progress
from orchestration.records.trials import Trial

_REDRAW_SECONDS = 0.5


class NotebookProgress(Progress):
    """One output with a bar and the leaderboard, which is updated in place."""

    handle: Any = None
    draw_at = 0.0

    def tell_ending(self, trial: Trial) -> None:
        """The leaderboard shows it."""

    def tick(self) -> None:
        if time.monotonic() > self.draw_at:
            self._draw()
            self.draw_at = time.monotonic() + _REDRAW_SECONDS

    def show(self, table: Any) -> None:
        self._draw() if self.handle else super().show(table)

    def _draw(self) -> None:
        from IPython.display import HTML, display

        picture = f'<progress value="{self._share_done():.3f}"></progress> {html.escape(self._status())}'
        if self.is_sweep and self.ledger.best:
            picture += text.as_html(*text.board(self.ledger, 5))
        if self.handle:
            self.handle.update(HTML(picture))
        else:
            self.handle = display(HTML(picture), display_id=True)
