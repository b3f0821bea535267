"""The calls in a benchdnn batch file, in MIOpenDriver lines or in an ONEDNN_VERBOSE log."""

import collections
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from opgen_runtime._errors import InvalidArgument
from opgen_runtime._ops import Case

from .._build import BuildItem, blaming
from . import verbose_log
from .batch import Batch, Combination
from .cases import case_of, skip_reason
from .miopen_flags import BASES, parse_command
from .options import DRIVER_OPTIONS
from .words import MAX_WORDS, Splicer, Word, numbered_lines, words_of

# After the program's name, as in MIOpen's own log; or at the start of a line, before a flag.
_MIOPEN_LINE = re.compile(
    r"(?:MIOpenDriver(?:\.exe)?[:\"']?\s+"
    rf"|^\s*+(?=(?:{'|'.join(BASES)})\s*+(?:$|#|--?[a-zA-Z])|[a-zA-Z]\w*+\s++-[a-uw-zA-Z]\s))"
    r"(\w+)((?:(?!MIOpen)[^#])*+)"
)
# A line that a library wrote is no comment, though a progress bar may have put a # before it.
_LOGGED = re.compile(rf"{verbose_log.MARK.pattern}|MIOpen(?:\(\w+\))?: Command")
_BENCHDNN_LINE = re.compile(r"--(?:softmax|prelu)\b")
_OTHER_DRIVERS = re.compile(
    "--(binary|bnorm|brgemm|concat|conv|deconv|eltwise|gnorm|graph|ip|lnorm|lrn|matmul|pool|reduction|reorder"
    "|resampling|rnn|sdpa|shuffle|sum|zeropad)"
)


class Found:
    """The distinct calls of a file, each with where it first stands, and how much was passed over and why."""

    def __init__(self, path: Path) -> None:
        self.requests: list[BuildItem] = []
        self.passed_over: collections.Counter[str] = collections.Counter()
        self._seen: set[object] = set()
        lines: list[Word] = []
        is_log, benchdnn_lines = False, 0
        for line in numbered_lines(path):
            if line.text.isspace() or (line.text.lstrip().startswith("#") and not _LOGGED.search(line.text)):
                continue
            with blaming(line.place):
                is_log |= self._read_log_line(line)
            benchdnn_lines += bool(_BENCHDNN_LINE.search(line.text))
            if not is_log and len(lines) <= MAX_WORDS:
                lines.append(line)
        if not is_log:
            self._read_batch(list(Splicer().splice(words_of(lines), (str(path.resolve()),))))
        elif benchdnn_lines:
            self.passed_over["benchdnn commands within a log"] = benchdnn_lines
        if not self.requests:
            raise InvalidArgument(f"{path} has no problem for one of opgen's operators{self._passed_over_text()}")

    def summary(self) -> str:
        return f"{len(self.requests)} distinct call{'s' * (len(self.requests) != 1)}{self._passed_over_text()}"

    def _passed_over_text(self) -> str:
        kinds = ", ".join(f"{count} {kind}" for kind, count in self.passed_over.most_common())
        return f"; passed over {self.passed_over.total()} ({kinds})" if kinds else ""

    def _is_new(self, key: object) -> bool:
        known = key in self._seen
        self._seen.add(key)
        return not known

    def _add(self, place: str, case: Case) -> None:
        if self._is_new(repr(case)):
            case.planned()
            self.requests.append(BuildItem(place, case.entry()))

    def _read_log_line(self, line: Word) -> bool:
        """Whether the line is oneDNN's or MIOpen's."""
        for event in verbose_log.events_of(line.text):
            if not event.is_ours:
                self.passed_over[event.primitive] += 1
            elif self._is_new(event):
                self._add(line.place, case_of(verbose_log.problem_of(event)))
        commands = [it for text in verbose_log.MARK.split(line.text) for it in _MIOPEN_LINE.findall(text)]
        for base, flags in commands:
            if base not in BASES:
                self.passed_over[base] += 1
            elif self._is_new((base, flags)):
                for case in itertools.chain(*parse_command(base, flags.split()).cases.values()):
                    self._add(line.place, case)
        return bool(commands or verbose_log.MARK.search(line.text))

    def _our_words(self, words: Iterable[Word]) -> Iterator[Word]:
        other = None
        for word in words:
            if match := _OTHER_DRIVERS.fullmatch(word.text):
                other = match[1]
            elif word.text[2:] in DRIVER_OPTIONS:
                other = None
            if word.text.rpartition("/")[2] == "benchdnn":
                continue
            if other is None:
                yield word
            elif not word.text.startswith("-"):
                self.passed_over[other] += 1

    def _read_batch(self, words: list[Word]) -> None:
        """A batch file seldom names its driver, but only a PReLU problem has two shapes."""
        words = list(self._our_words(words))
        first = next((word.text for word in words if not word.text.startswith("-")), "")
        for problem in Batch([Word("--prelu" if ":" in first.partition("n")[0] else "--softmax", ""), *words]):
            self._add_problem(problem)

    def _add_problem(self, problem: Combination) -> None:
        if reason := skip_reason(problem):
            self.passed_over[reason.lower()] += 1
        else:
            with blaming(f"{problem.place}: {problem.text()}"):
                self._add(problem.place, case_of(problem))
