"""How far a batch has come and how long it has left, on standard error beside its result lines."""

import datetime
import sys
import time

SECONDS_ON_TERMINAL = 0.2
SECONDS_IN_LOG = 10.0
_ERASE_LINE = "\r\x1b[K"


class Progress:
    """One line that is rewritten on a terminal; elsewhere, a line now and then."""

    def __init__(self, total: int) -> None:
        self._total, self._done = total, 0
        self._start = self._shown = time.monotonic()
        self._on_terminal = sys.stderr.isatty()
        self._text = ""

    def _show(self, doing: str = "") -> None:
        now = time.monotonic()
        due = now - self._shown >= (SECONDS_ON_TERMINAL if self._on_terminal else SECONDS_IN_LOG)
        if due:
            self._shown, self._text = now, f"{self._done} of {self._total} problems{doing}"
            if self._done:
                left = (now - self._start) * (self._total - self._done) / self._done
                self._text += f", about {datetime.timedelta(seconds=round(left))} left"
        if self._on_terminal:
            print(_ERASE_LINE + self._text, end="", file=sys.stderr, flush=True)
        elif due:
            print(self._text, file=sys.stderr)

    def compiled(self, done: int, total: int) -> None:
        self._show(f", compiled {done} of the next {total} kernels")

    def finished(self, lines: str) -> None:
        """Print a problem's result lines."""
        self.close()
        print(lines, flush=True)
        self._done += 1
        self._show()

    def close(self) -> None:
        if self._on_terminal:
            print(_ERASE_LINE, end="", file=sys.stderr, flush=True)
