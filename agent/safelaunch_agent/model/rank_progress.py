"""Follows one rank's progress: when it last got on, worked, and began to wait."""

from dataclasses import dataclass, field

from safelaunch_agent.model.events import WorkSeen
from safelaunch_agent.model.rank_messages import Beat, InSections, Section

KERNEL_LOOKS = 3  # any read from a disk is in the kernel for a moment


@dataclass
class RankProgress:
    progress_at: float
    work_at: float = 0.0
    wait_at: float | None = None
    heard_at: float | None = None  # None for a program without our bootstrap
    beat: Beat = field(default_factory=Beat)
    work: WorkSeen | None = None
    inits: int = 0
    has_speaker: bool = False  # not between two Pythons, nor after our part has given up
    _kernel_looks: int = 0
    _section_changes: int = 0
    _sections: dict[int, tuple[Section, float]] = field(default_factory=dict)

    def hear(self, beat: Beat, now: float) -> bool:
        """Whether the rank has made progress."""
        progressed = beat.progress != self.beat.progress
        if progressed:
            self.advance(now)
        if beat.gpu_work != self.beat.gpu_work:
            self.work_at, self.wait_at = now, None
        if beat.sections:
            self.set_sections(beat.sections, now)
        if not beat.waiting:
            self.wait_at = None
        elif self.wait_at is None:
            self.wait_at = now
        self.beat, self.heard_at, self.has_speaker = beat, now, True
        return progressed

    def advance(self, now: float) -> None:
        self.progress_at, self.wait_at, self.work = now, None, None

    def see(self, work: WorkSeen, on_gpu: bool, now: float) -> None:
        self.work = work
        self._kernel_looks = self._kernel_looks + 1 if work.in_kernel and not work.working else 0
        if work.working and not on_gpu:
            self.work_at = now

    def set_sections(self, news: InSections, now: float) -> None:
        if news.changes > self._section_changes:
            known, self._section_changes = self._sections, news.changes
            self._sections = {
                key: known.get(key, (each, now)) for key, each in news.sections.items()
            }
            self.progress_at = now

    def forget_work(self) -> None:
        self.work = None

    def assume_work(self, now: float) -> None:
        """While only a busy peer is measured."""
        self.work, self.work_at = None, now

    def note_init(self, now: float) -> None:
        self.inits += 1
        self.advance(now)

    def lose_speaker(self) -> None:
        self.has_speaker = False

    def start_over(self) -> None:
        """Beneath a wrapper, one Python may follow another."""
        self._sections, self._section_changes = {}, 0

    @property
    def in_kernel(self) -> bool:
        return self.work is not None and self._kernel_looks >= KERNEL_LOOKS

    @property
    def section(self) -> Section | None:
        """The innermost one that has a limit, or else the innermost."""
        sections = [section for section, _ in reversed(self._sections.values())]
        return min(sections, key=lambda section: section.timeout is None, default=None)

    def overdue_section(self, now: float) -> Section | None:
        for section, entered in self._sections.values():
            if section.timeout is not None and now - entered >= section.timeout:
                return section
        return None
