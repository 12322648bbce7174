"""Gathers the nodes' summaries into rounds, and tells of each cause once."""

from collections.abc import Sequence

from safelaunch_agent.diagnosis.slowness.judgement import confirm, is_alike, judge
from safelaunch_agent.diagnosis.slowness.ranks import FEWEST_STEPS, median
from safelaunch_agent.diagnosis.slowness.tally import mean_shares
from safelaunch_agent.model.slowness import JobTimes, NodeTimes, SlowCause, Slowness
from safelaunch_agent.model.time_use import Use

MOST_NOTES = 20
SLOWER_AGAIN = 1.5  # times the step of an earlier note


class SlowWatch:
    """For a whole job, since a restart seldom cures a cause."""

    def __init__(self) -> None:
        self._attempt = -1
        self._rounds: dict[int, dict[str, NodeTimes]] = {}  # these three by their span
        self._last: dict[int, list[Slowness]] = {}
        self._standing: dict[int, list[Slowness]] = {}
        self._times: JobTimes | None = None
        self._told: list[Slowness] = []

    def standing(self, attempt: int) -> list[Slowness] | None:
        """None until it has judged two rounds."""
        return self._standing.get(1) if attempt == self._attempt else None

    def times(self, attempt: int) -> JobTimes | None:
        return self._times if attempt == self._attempt else None

    def hear(self, summary: NodeTimes, nodes: int) -> list[Slowness]:
        """Returns what is new. A round ends with its last node, or with the next round's first."""
        if summary.attempt != self._attempt:
            self._attempt, self._times = summary.attempt, None
            self._rounds, self._last, self._standing = {}, {}, {}
        span, news = summary.span, []
        if summary.node_id in self._rounds.get(span, ()):
            news += self._close(span)
        self._rounds.setdefault(span, {})[summary.node_id] = summary
        if len(self._rounds[span]) >= nodes:
            news += self._close(span)
        return news

    def _close(self, span: int) -> list[Slowness]:
        nodes = list(self._rounds.pop(span).values())
        steps = [each.steps for node in nodes for each in node.ranks if each.samples]
        if any(node.is_rough for node in nodes):  # the pace is as it was, and so are the findings
            self._last.pop(span, None)
        else:
            found = judge(nodes) if not steps or median(steps) >= FEWEST_STEPS else []
            if span in self._last:
                self._standing[span] = confirm(self._last[span], found)
            self._last[span] = found
        if span == 1 and steps:
            self._times = _sum_up(nodes, straggler_of(self._standing.get(span, ())))
        known = len(self._told)
        for finding in self._standing.get(span, ()):
            if len(self._told) < MOST_NOTES and not self._has_told(finding):
                self._told.append(finding)
        return self._told[known:]

    def _has_told(self, finding: Slowness) -> bool:
        def is_same(earlier: Slowness) -> bool:
            if finding.cause is SlowCause.SLOWER and finding.change and earlier.change:
                has_grown = finding.change.after >= SLOWER_AGAIN * earlier.change.after
                return not has_grown or _function(earlier) == _function(finding)
            by_line = finding.cause is SlowCause.OWN_WORK
            return is_alike(earlier, finding) and not (
                by_line and _function(earlier) != _function(finding)
            )

        return any(map(is_same, self._told))


def straggler_of(findings: Sequence[Slowness]) -> int | None:
    return next((each.ranks[0] for each in findings if each.ranks), None)


def _function(finding: Slowness) -> str:
    return finding.site.line.function if finding.site and finding.site.line else ""


def _sum_up(nodes: Sequence[NodeTimes], slowest: int | None) -> JobTimes:
    ranks = [each for node in nodes for each in node.ranks if each.samples]
    shares = dict.fromkeys(Use, 0.0) | mean_shares(ranks)
    return JobTimes(median(each.step_seconds for each in ranks), shares, slowest)
