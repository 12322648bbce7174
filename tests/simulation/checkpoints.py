"""Under --recover: scripts that save, and what must be made of their checkpoints."""

from safelaunch_agent.model.checkpoints import CheckpointsSeen
from safelaunch_agent.model.job_history import AttemptEnded

CRASHES = 3  # alike and with no progress between, so many would stop the job


class Checkpoints:
    def __init__(self, world):
        self._world = world
        self.newest, self._has_old_one = 0, world.random.choice([0, 1])
        self.saved_in = set()  # the attempts, while they ran
        self.gets_on = self.saves_when_stopped = False

    def save(self):
        self.newest += 1

    def look(self):
        age = 1.0 if self.newest else 1e6 if self._has_old_one else None
        return CheckpointsSeen(self.newest, self.newest, age)

    def before_crash(self, rank):
        if self.gets_on:
            self.save()
            self.saved_in.add(rank.attempt)
            if len(self.saved_in) == CRASHES:
                self._world.bad_rank = None

    def after_signal(self, rank):
        """Only once the head has looked. It cannot tell an earlier one from any other."""
        stopped_at = self._world.head.stopped_at.get(rank.attempt, self._world.now)
        if self.saves_when_stopped and self._world.now > stopped_at:
            self.save()


# Faults


def crashes_between_checkpoints(world, host):
    world.bad_rank = world.random.randrange(world.least * world.ranks)
    world.checkpoints.gets_on = True


def bad_code_with_checkpoints(world, host):
    """The other ranks save as they are stopped."""
    world.bad_rank = world.random.randrange(world.least * world.ranks)
    world.checkpoints.saves_when_stopped = True


CHECKPOINT_FAULTS = [crashes_between_checkpoints, bad_code_with_checkpoints]


# Promises


def at_the_end(world):
    head = world.head
    ends = [each for each in head.history if isinstance(each, AttemptEnded)]
    if world.only_fault("crashes_between_checkpoints"):
        assert head.verdict.root_cause is None, "a job that gets on is stopped"
        seen = {number for number, each in enumerate(ends) if each.saved}
        assert seen == world.checkpoints.saved_in, "a checkpoint counts for the wrong attempt"
    if world.only_fault("bad_code_with_checkpoints"):
        assert not any(each.saved for each in ends), "a last save counts as progress"
        assert head.verdict.root_cause, "a crash loop goes on"
