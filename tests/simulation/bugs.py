"""Bugs to plant, at least one for each promise: a check that cannot fail would prove nothing.

Each goes in through a seam: a table, a function or method that is replaced, or the network.
"""

import dataclasses
import math
import signal
from collections.abc import Callable

from msgspec.structs import replace

from safelaunch_agent.diagnosis.hangs import limits, stalls, watch
from safelaunch_agent.head import ctl_requests, exclusions, roster, transitions
from safelaunch_agent.head.aftermath import Aftermath
from safelaunch_agent.head.coordinator import Coordinator
from safelaunch_agent.head.exclusions import Exclusions
from safelaunch_agent.head.fencing import Fencing
from safelaunch_agent.head.job_signals import JobSignals
from safelaunch_agent.head.job_state import JobState
from safelaunch_agent.head.member import Member
from safelaunch_agent.head.membership import Membership
from safelaunch_agent.head.outsiders import Outsiders
from safelaunch_agent.head.roster import Roster
from safelaunch_agent.model import events, signals
from safelaunch_agent.model.ctl_messages import Verb
from safelaunch_agent.model.incidents import Cause, Verdict
from safelaunch_agent.model.job_history import Sign
from safelaunch_agent.model.job_spec import Check
from safelaunch_agent.model.lease import AgentsLease, GuardsLease
from safelaunch_agent.model.messages import Directive, NodeStatus
from safelaunch_agent.model.outlook import Hold, Outlook
from safelaunch_agent.model.pace import Pace
from safelaunch_agent.model.phases import Stage
from safelaunch_agent.node import head_contact, node
from safelaunch_agent.node.head_contact import HeadContact
from safelaunch_agent.node.saves import SaveWatch
from safelaunch_agent.node.stopping import Stopping
from safelaunch_agent.node.stuck_ranks import StuckRanks
from safelaunch_agent.recovery import blame, cures, evidence, next_step
from safelaunch_agent.recovery.attempt_log import AttemptLog
from safelaunch_agent.recovery.bad_nodes import BadNodes
from safelaunch_agent.recovery.cures import Cure
from safelaunch_agent.recovery.pause import Pause
from safelaunch_agent.recovery.progress import Progress
from safelaunch_agent.recovery.time_limit import Deadline, TimeLimit
from simulation.world import World


@dataclasses.dataclass(frozen=True)
class Bug:
    plant: Callable  # it is given pytest's `monkeypatch`
    complaint: str
    shows_in: Callable  # only to save time: the other worlds are not run


BUGS = {}


def bug(complaint, shows_in=lambda world: True):
    def register(plant):
        BUGS[plant.__name__] = Bug(plant, complaint, shows_in)

    return register


def suffers(fault):
    return lambda world: fault in world.planned_faults


def only(fault, condition=lambda world: True):
    return lambda world: world.is_calm and world.planned_faults == [fault] and condition(world)


def has_time_limit(world):
    return world.head.allocation is not None


def ends_hangs(world):
    return world.timeouts.ends_hangs and not world.timeouts.only_warns


def wrap(patch, owner, name, wrapper):
    """The wrapper gets the original first."""
    original = getattr(owner, name)
    patch.setattr(owner, name, lambda *args, **options: wrapper(original, *args, **options))


def tamper(patch, kind, **fields):
    def send(original, world, source, target, deliver, message):
        changed = replace(message, **fields) if isinstance(message, kind) else message
        original(world, source, target, deliver, changed)

    wrap(patch, World, "send", send)


# The life of a job


@bug("the store closes")
def the_store_closes_before_the_nodes_are_clear(patch):
    patch.setitem(transitions.STAGE_NEEDED, transitions.Trigger.ALL_CLEAR, Stage.RETURNED)


@bug("the store closes|success for unfinished work")
def a_status_from_the_last_attempt_counts_for_this_one(patch):
    def sum_up(original, self):
        original(self)
        self.stage = self.status.stage if self.placement else Stage.CLEAR

    wrap(patch, Member, "_sum_up", sum_up)


@bug("does not end", suffers("the_agent_and_guard_are_killed"))
def a_silent_node_is_never_given_up(patch):
    patch.setattr(Membership, "drop_silent_nodes", lambda self: False)


@bug("success for unfinished work|does not end", suffers("a_partition"))
def a_node_that_is_cut_off_assumes_the_best(patch):
    def overlook(root_cause, known):
        return root_cause([each for each in known if each.cause is not Cause.NODE_LOST])

    wrap(patch, node, "root_cause", overlook)


@bug(
    "success for unfinished work",
    lambda world: world.check is Check.FIRST and suffers("a_partition")(world),
)
def a_passed_check_counts_as_the_jobs_success(patch):
    tamper(patch, Directive, script_follows=False)


@bug("unchecked", lambda world: world.check is Check.FIRST and world.least < world.size)
def a_node_that_comes_late_is_not_checked(patch):
    patch.setattr(Roster, "all_checked", lambda self: any(each.checked for each in self.choose()))


@bug("another verdict", suffers("a_rank_crashes"))
def a_node_prefers_its_own_failure_to_the_heads_verdict(patch):
    def handle(original, self, news, now):
        (event,), attempts = news, self.history.attempts
        if isinstance(event, Directive) and event.verdict and attempts and attempts[-1].root_cause:
            event = replace(event, verdict=Verdict(attempts[-1].root_cause))
        return original(self, [event], now)

    wrap(patch, node.Node, "handle", handle)


# Hangs


@bug("a healthy job is ended", lambda world: ends_hangs(world) and suffers("a_slow_rank")(world))
def the_hang_timeout_is_too_short(patch):
    def find_breach(original, job, found, timeouts, excused):
        short = dataclasses.replace(timeouts, hang=0.7 * timeouts.hang)
        return original(job, found, short, excused)

    wrap(patch, limits, "find_breach", find_breach)


@bug("a healthy job is ended", suffers("a_slow_rank"))
def a_long_wait_counts_as_a_deadlock(patch):
    def deadlocked(job, shared_waits):
        return {rank for each in shared_waits.values() for rank in each.present}

    patch.setattr(stalls, "deadlocked", deadlocked)


@bug("a healthy job is ended", suffers("a_rank_is_stopped"))
def a_rank_may_not_be_stopped_for_a_moment(patch):
    def build(original, self, ranks, stopping, timeouts, emit):
        original(self, ranks, stopping, dataclasses.replace(timeouts, heartbeat=1), emit)

    wrap(patch, StuckRanks, "__init__", build)


@bug("only wants warnings", lambda world: world.timeouts.only_warns)
def the_head_ignores_on_hang_warn(patch):
    def build(original, self, pace):
        original(self, Pace(dataclasses.replace(pace.timeouts, only_warns=False)))

    wrap(patch, watch.HangWatch, "__init__", build)


@bug("only wants warnings", lambda world: world.timeouts.only_warns)
def a_node_ignores_on_hang_warn(patch):
    patch.setattr(StuckRanks, "end_hang", lambda self, rank, what, **_: rank.fail(what))


@bug("a_rank_stalls is not ended in time", only("a_rank_stalls", ends_hangs))
def the_hang_timeout_is_ignored(patch):
    def find_breach(original, job, found, timeouts, excused):
        return original(job, found, dataclasses.replace(timeouts, hang=math.inf), excused)

    wrap(patch, limits, "find_breach", find_breach)


@bug("a_deadlock is not ended in time", only("a_deadlock"))
def no_deadlock_is_ever_proven(patch):
    patch.setattr(stalls, "deadlocked", lambda job, shared_waits: set())


@bug("is not named", only("a_rank_stalls", ends_hangs))
def those_who_wait_are_blamed(patch):
    def incident_of(original, stall, job, why):
        return replace(original(stall, job, why), rank=min(stall.waiters))

    wrap(patch, limits, "incident_of", incident_of)


@bug("a long wait is silent", only("a_rank_stalls", lambda world: not ends_hangs(world)))
def nobody_looks_into_a_long_wait(patch):
    patch.setattr(watch.HangWatch, "review", lambda self, nodes, now, pace: None)


@bug("still works is told to exit", suffers("a_rank_lingers"))
def a_finished_rank_that_works_counts_as_idle(patch):
    def handle(original, self, news, now):
        (event,) = news
        if isinstance(event, events.LingerSeen):
            event = replace(event, outlook=Outlook(Hold.BLOCKED))
        return original(self, [event], now)

    wrap(patch, node.Node, "handle", handle)


@bug("a sleep is cut short", suffers("a_rank_lingers"))
def the_head_does_not_hear_of_sleeps(patch):
    tamper(patch, NodeStatus, asleep_until=0)


@bug("success after work was cut", suffers("a_rank_lingers"))
def the_head_does_not_hear_of_a_cut(patch):
    tamper(patch, NodeStatus, cut=None)


@bug("does not end", suffers("a_rank_lingers"))
def a_rank_may_linger_for_ever(patch):
    tamper(patch, Directive, dismissals=0)


@bug("only slow fails", only("a_rank_lingers"))
def a_rank_that_lingers_has_failed(patch):
    def show_holders(self, rank, problem):
        rank.fail(problem, Cause.NODE_BROKEN)

    patch.setattr(StuckRanks, "show_holders", show_holders)


# Signals and safelaunch-ctl


@bug("reaches a rank twice", suffers("a_user_signal"))
def each_way_counts_as_another_signal(patch):
    patch.setattr(signals, "SAME_SIGNAL_WITHIN", 0)


@bug("does not reach a rank", only("a_user_signal"))
def a_signal_stays_on_its_node(patch):
    tamper(patch, NodeStatus, signals={})


@bug("was not for it|a stop is ignored|stopped starts again", suffers("a_ctl_signal"))
def only_sigterm_stops_the_job(patch):
    patch.setattr(signals, "stops_job", lambda event, _: event.number == signal.SIGTERM)


@bug("a stop is ignored|stopped starts again", suffers("a_ctl_stop"))
def ctl_stop_depends_on_the_signals_to_handle(patch):
    patch.setattr(signals, "stops_job", lambda event, stop_signals: event.number in stop_signals)


@bug("nobody asked for this stop", suffers("a_user_signal"))
def a_signal_for_the_ranks_stops_the_job(patch):
    patch.setattr(signals, "stops_job", lambda event, stop_signals: True)


@bug("a second stop signal", suffers("a_stop_signal"))
def the_stop_signal_is_repeated(patch):
    def advance(original, self, *arguments):
        self.signalled = False
        self._dealt_with.clear()
        original(self, *arguments)

    wrap(patch, Stopping, "advance", advance)


@bug("a stop is refused", suffers("a_ctl_stop"))
def only_a_running_job_can_be_stopped(patch):
    def refusal(original, request, *state):
        return original(replace(request, verb=Verb.RESTART), *state)

    wrap(patch, ctl_requests, "refusal", refusal)


@bug("asked for fails the job|a restart is left out", only("a_ctl_restart"))
def a_restart_is_never_refused(patch):
    patch.setattr(ctl_requests, "refusal", lambda *_: "")


@bug("a restart is left out", only("a_ctl_restart"))
def a_restart_does_nothing(patch):
    patch.setattr(ctl_requests, "event_for", lambda request, host: None)


# Recovery


@bug("asked for is counted", only("a_ctl_restart"))
def every_restart_counts(patch):
    def decide(original, *arguments):
        return dataclasses.replace(original(*arguments), counts=True)

    wrap(patch, next_step, "decide", decide)


@bug("too many restarts", suffers("a_rank_crashes"))
def one_restart_too_many(patch):
    def decide(original, policy, ended):
        return original(policy, dataclasses.replace(ended, restarts=ended.restarts - 1))

    wrap(patch, next_step, "decide", decide)


@bug("stopped starts again", suffers("a_ctl_stop"))
def a_stop_is_restarted_like_a_failure(patch):
    patch.setattr(next_step, "NO_USE_RESTARTING", set())


@bug(
    "is reported as a planned restart",
    lambda world: (
        world.check is Check.NONE and {"a_ctl_restart", "a_ctl_stop"} <= {*world.planned_faults}
    ),
)
def the_first_incident_hides_a_stop(patch):
    def decide(original, policy, ended):
        stop = next_step.NextStep(Cure.STOP, ended.cause)
        return stop if ended.stop_requested else original(policy, ended)

    wrap(patch, next_step, "decide", decide)


def _after_job_with(patch, change):
    def after_job(original, self, verdict, stopped, now):
        return original(self, change(verdict), stopped, now)

    wrap(patch, TimeLimit, "after_job", after_job)


@bug("a requeue that is not due", has_time_limit)
def a_job_that_ignored_the_warning_is_requeued(patch):
    _after_job_with(patch, lambda verdict: replace(verdict, after_warning=not verdict.root_cause))


@bug("a pause passes for the job's end", has_time_limit)
def no_job_has_paused(patch):
    _after_job_with(patch, lambda verdict: replace(verdict, after_warning=False))


@bug("another verdict than the head", has_time_limit)
def nodes_leave_before_the_requeue_is_settled(patch):
    def conclude(original, self, verdict, awaits):
        original(self, verdict, None)

    wrap(patch, JobState, "conclude", conclude)


@bug("a requeue is left out", has_time_limit)
def no_job_is_requeued(patch):
    wrap(patch, TimeLimit, "after_job", lambda f, *args: replace(f(*args), wants_requeue=False))


@bug("a requeue that is not due", has_time_limit)
def earlier_requeues_are_forgotten(patch):
    def build(original, self, job):
        original(self, dataclasses.replace(job, requeues=0))

    wrap(patch, TimeLimit, "__init__", build)


@bug("warns too early", has_time_limit)
def the_warning_comes_early(patch):
    wrap(patch, TimeLimit, "look", lambda look, self, left: look(self, left - 2))


@bug("does not warn", has_time_limit)
def the_warning_comes_late(patch):
    wrap(patch, TimeLimit, "look", lambda look, self, left: look(self, left + 2))


@bug("warns twice", has_time_limit)
def the_warning_is_repeated(patch):
    def look(original, self, left):
        original(self, math.inf)  # as if the limit had grown in between
        return original(self, left)

    wrap(patch, TimeLimit, "look", look)


# The store


def _overlook_store(patch, stopped):
    def handle(original, self, news, now):
        return [] if news == [events.StoreSeen(stopped)] else original(self, news, now)

    wrap(patch, node.Node, "handle", handle)


@bug("does not end", suffers("the_store_is_stopped"))
def a_stopped_store_goes_unnoticed(patch):
    _overlook_store(patch, stopped=True)


@bug("may still serve is killed", suffers("the_store_is_stopped"))
def a_store_that_goes_on_stays_suspect(patch):
    _overlook_store(patch, stopped=False)


# Leases


@bug("beside the next attempt", suffers("a_cut_and_a_spare"))
def only_recover_has_leases(patch):
    patch.setattr(Fencing, "_could_outlast_a_loss", lambda self: self._state.terms.policy.recovers)
    patch.setattr(Fencing, "note_loss", lambda *_: None)


@bug("beside the next attempt", suffers("a_cut_and_a_spare"))
def a_spare_replaces_a_node_that_had_no_lease(patch):
    patch.setattr(Fencing, "note_loss", lambda *_: None)


@bug("beside the next attempt", only("a_hang_up_and_a_cut"))
def a_hang_up_proves_an_agents_death(patch):
    def on_hang_up(original, self, event):
        original(self, event)
        original(self, replace(event, refused=True))

    wrap(patch, Membership, "hear_hang_up", on_hang_up)


@bug("loses its time to save", only("a_lasting_cut"))
def every_job_has_leases(patch):
    patch.setattr(Fencing, "_could_outlast_a_loss", lambda self: True)


@bug("loses its time to save", only("a_cut_during_a_stop", lambda world: world.restarts))
def a_lease_outlasts_a_stop(patch):
    def hear(original, self, directive):
        original(self, replace(directive, leased=directive.leased or self.applies))

    wrap(patch, AgentsLease, "hear", hear)


@bug("a short outage costs an attempt", only("a_pause"))
def a_lease_is_too_short(patch):
    def renew(original, self, clock, confirmed, length, now):
        original(self, clock, confirmed, length and length / 3, now)

    wrap(patch, GuardsLease, "renew", renew)


@bug("beside the new head's attempt", only("the_head_is_isolated"))
def a_head_that_is_cut_off_goes_on(patch):
    patch.setattr(Fencing, "_may_be_replaced", lambda self: False)


@bug("beside the new head's attempt", only("the_head_dies_beside_a_frozen_agent"))
def a_new_head_starts_at_once(patch):
    patch.setattr(HeadContact, "time_until_leases_end", lambda self, now: 0)


# Preemption, a step's end and checkpoints


@bug("killed within the preemption's grace", only("slurm_preempts"))
def a_preemptions_grace_stays_with_the_head(patch):
    tamper(patch, Directive, preemption_grace=0)


@bug("after SLURM's KILL", only("slurm_preempts"))
def a_preemptions_grace_counts_twice(patch):
    wrap(patch, JobSignals, "grant", lambda grant, self, grace: grant(self, 2 * grace))


@bug("preempted starts again|preemption is reported as", suffers("slurm_preempts"))
def a_preemption_only_lengthens_the_grace(patch):
    patch.setattr(
        Coordinator, "_on_preemption", lambda self, grace: self.state.signals.grant(grace)
    )


@bug("a preemption is reported as", only("slurm_preempts", lambda world: world.recovers))
def the_first_node_to_be_signalled_is_missed_at_once(patch):
    patch.setattr(JobSignals, "stop_may_come", lambda self, now: False)


@bug("waits for a step that has ended", only("no_agent_can_start"))
def a_steps_end_goes_unnoticed(patch):
    patch.setattr(Exclusions, "hear_steps_end", lambda self, exit_code: None)


@bug("step's end and the requeue do not agree", only("no_agent_can_start"))
def a_step_that_can_start_nowhere_is_requeued(patch):
    patch.setattr(exclusions, "STEP_ABORTED", range(256))


@bug("step's end is blamed on a node", only("srun_gives_the_step_up"))
def nodes_that_go_together_have_each_broken_down(patch):
    patch.setattr(BadNodes, "find_common_loss", lambda self, contacts: None)


@bug("a job that gets on is stopped", only("crashes_between_checkpoints"))
def a_checkpoint_is_no_progress(patch):
    wrap(patch, Progress, "note", lambda note, self, step, _, *rest: note(self, step, False, *rest))


@bug("counts as progress", only("bad_code_with_checkpoints"))
def a_save_on_the_way_out_is_progress(patch):
    patch.setattr(AttemptLog, "note_stop", lambda self, is_planned, now: None)


# --recover


def recovers(fault):
    return lambda world: world.recovers and fault in world.planned_faults


@bug("runs beside the next attempt", recovers("a_lasting_cut"))
def a_node_that_is_cut_off_takes_its_time(patch):
    patch.setattr(node.Node, "_is_given_up", lambda self, now: False)
    patch.setattr(GuardsLease, "renew", lambda *_: None)


@bug("runs beside the next attempt", recovers("a_pause"))
def a_lease_never_ends(patch):
    patch.setattr(GuardsLease, "renew", lambda *_: None)


@bug("loses its ranks", recovers("a_drain"))
def a_spare_is_put_last(patch):
    patch.setattr(roster, "_keeping_places", list)


@bug("goes on without its batch host", recovers("a_drain"))
def the_batch_host_is_a_node_like_any_other(patch):
    patch.setattr(Exclusions, "is_batch_host_taken", False)


@bug("other than three attempts", recovers("bad_code"))
def a_crash_loop_gets_another_chance(patch):
    patch.setattr(blame, "SAME_ERRORS", 4)


@bug("bad code is blamed on a node|a crash loop", recovers("bad_code"))
def a_suspect_is_found_guilty(patch):
    def judge(original, failures):
        found = original(failures)
        is_suspect = found.blame is blame.Blame.SUSPECT
        return dataclasses.replace(found, blame=blame.Blame.NODE) if is_suspect else found

    wrap(patch, blame, "judge", judge)
    patch.setattr(BadNodes, "_clear", lambda self, names: None)


@bug("blamed on the code", recovers("an_outage"))
def an_outage_is_a_failure_like_any_other(patch):
    patch.setattr(evidence, "_sign_of", lambda *_, **__: Sign.NONE)


@bug("from outside is blamed on a node", recovers("flaky_storage"))
def to_try_a_spare_is_a_finding(patch):
    def follow(original, self, step, *rest):
        original(self, step, *rest)
        if step.cure is Cure.TRY_SPARE:
            self._tried = step.finding.nodes

    def take_news(original, self):
        self.reasons |= dict.fromkeys(vars(self).pop("_tried", ()), "a spare was tried")
        return original(self)

    wrap(patch, BadNodes, "follow", follow)
    wrap(patch, BadNodes, "take_news", take_news)


@bug("the pauses do not grow", only("a_lasting_outage"))
def all_pauses_are_alike(patch):
    patch.setattr(cures, "pause_after", lambda outages: 20.0)


@bug("an outage gets the wrong time", only("a_lasting_outage"))
def an_outage_gets_a_minute(patch):
    patch.setattr(blame, "LONGEST_OUTAGE", 60.0)


@bug("a pause goes on", only("a_lasting_outage"))
def nothing_ends_a_pause(patch):
    patch.setattr(Pause, "end", lambda self: None)


@bug("warning do not agree|a pause goes on", only("a_lasting_outage"))
def a_warning_in_a_pause_is_lost(patch):
    patch.setattr(Pause, "left_to_next_allocation", lambda self, is_near, now: None)


@bug("blamed for the batch host's cut", only("the_batch_host_is_cut_off"))
def a_head_that_is_cut_off_writes_its_losses_down(patch):
    wrap(patch, Exclusions, "review", lambda original, self: (original(self), self.record()))


@bug(
    "beside the next allocation",
    only("the_batch_host_is_cut_off", lambda world: len(world.hosts) == 3),
)
def a_head_that_is_cut_off_from_slurm_goes_on(patch):
    patch.setattr(Fencing, "_could_requeue_unseen", lambda self, member: False)


@bug("a bad node is given ranks", recovers("a_flaky_node"))
def a_bad_node_stays(patch):
    patch.setattr(Exclusions, "_send_away", lambda self, member: None)


@bug("goes unnamed|can do without ends it", recovers("a_flaky_node"))
def ranks_are_not_exchanged(patch):
    patch.setattr(Roster, "exchange", lambda self, member: member)


@bug("a stranger is told", lambda world: world.is_open and "a_node_joins" in world.planned_faults)
def a_spare_of_an_open_job_is_told_everything(monkeypatch):
    monkeypatch.setattr(Outsiders, "censor", lambda self, order: order)


# Large jobs


@bug("is not ended in time|a long wait is silent", only("a_rank_stalls", lambda w: w.is_large))
def a_large_job_keeps_its_still_ranks_to_itself(patch):
    patch.setattr(head_contact, "_only_in_a_step", lambda status, recently: True)


@bug(
    "a passing fault is blamed on a node",
    lambda world: world.is_large and world.recovers and not world.planned_faults,
)
def a_large_jobs_beats_outgrow_its_limits(patch):
    patch.setattr(Pace, "interval", property(lambda self: 1 + 20 * self._slack))


# Saves and the time limit


@bug("could have been finished is cut", only("a_crash_during_a_save"))
def a_save_is_not_waited_for(patch):
    patch.setattr(SaveWatch, "is_saving", lambda self, now, until: False)


@bug("runs into its limit", lambda world: has_time_limit(world) and not world.planned_faults)
def a_deaf_script_is_left_to_the_limit(patch):
    patch.setattr(Deadline, "is_due", lambda self, is_heeded, now: False)


@bug("just before the time limit", has_time_limit)
def a_failure_after_the_warning_gets_its_restart(patch):
    patch.setattr(Pause, "left_to_next_allocation", lambda self, is_near, now: None)
    patch.setattr(next_step, "_at_time_limit", lambda policy, attempt, step, cause: step)


@bug("beside --before-restart", lambda world: world.prepares_restarts)
def before_restart_is_not_waited_for(patch):
    patch.setattr(
        Aftermath, "is_preparing", property(lambda _: False, lambda *_: None), raising=False
    )
