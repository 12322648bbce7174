"""The words for what follows an attempt, and why. Nothing is decided here."""

from collections.abc import Sequence
from dataclasses import dataclass

from safelaunch_agent.model.incidents import EXIT_BAD_NODE, EXIT_DO_NOT_RESTART, Cause
from safelaunch_agent.model.job_history import Sign
from safelaunch_agent.model.notices import Say, warning
from safelaunch_agent.model.wording import counted, duration, printable, some_of
from safelaunch_agent.recovery.blame import Blame, Finding, Ground
from safelaunch_agent.recovery.cures import Cure
from safelaunch_agent.recovery.next_step import Lack, NextStep
from safelaunch_agent.recovery.policy import Policy

NONE_CAN_COME = "too few nodes are left for another attempt, and no other can join this job"
_STUCK = "with no progress between"
_ACCUSED = f"the script has exited with code {EXIT_BAD_NODE} on"
# Each completes "since ...".
GROUNDS = {
    Ground.NONE: "nothing points at {nodes}",
    Ground.OUT_OF_SERVICE: "{nodes} {are} out of service",
    Ground.OUT_OF_REACH: "the nodes cannot be reached",
    Ground.HARDWARE: "the fault lies with {nodes}",
    Ground.SCRIPT_SAYS_STOP: f"the script has exited with code {EXIT_DO_NOT_RESTART}",
    Ground.ACCUSED: f"{_ACCUSED} {{nodes}}",
    Ground.MOST_ACCUSED: f"{_ACCUSED} most nodes, and they cannot all be bad",
    Ground.SOME_FAIL_EARLY: "only {nodes} failed before the script ran",
    Ground.ALL_FAIL_EARLY: "it fails before the script runs, and singles out no node",
    Ground.FAILS_AGAIN: "{nodes} alone has failed {count} times",
    Ground.FAILS_AGAIN_STUCK: f"{{nodes}} alone has failed {{count}} times, {_STUCK}",
    Ground.STAYS_WITH_NODE: "{nodes} alone has failed {count} times, whichever ranks it had",
    Ground.SAME_ERROR: f"the same error has come {{count}} times, {_STUCK}",
    Ground.MANY_ERRORS: f"{{count}} attempts have failed, {_STUCK}",
    Ground.TORN_CHECKPOINT: "the script fails on an incomplete checkpoint",
    Ground.FROM_OUTSIDE: "the error came from outside",
    Ground.LONG_OUTAGE: f"errors from outside have ended {{count}} attempts in {{time}}, {_STUCK}",
}


@dataclass(frozen=True)
class Moves:
    """How the nodes have been moved for a step."""

    newcomers: Sequence[str] = ()  # spares that get ranks
    partner: str = ""  # in an exchange
    nodes_left: int = 0


def describe(step: NextStep, policy: Policy, restarts: int, moves: Moves) -> Say:
    """`restarts` are those before this step."""
    if not step.cure.goes_on:
        return Say(describe_end(step, policy))
    count = f"restart {restarts + 1} of {policy.max_restarts}"
    if step.finding:
        only_waits = step.cure is Cure.RESTART and step.finding.outages  # so it names no node
        ground = GROUNDS[Ground.FROM_OUTSIDE] if only_waits else describe_ground(step.finding)
        text = f"{_describe_cure(step, step.finding, moves)}, since {ground}"
        text += f" ({count})" * step.counts
        return Say(text + (f"; the next attempt starts in {step.pause:g} s" if step.pause else ""))
    cause = step.cause
    match step.cure:
        case Cure.START_SCRIPT:
            return Say("starting the script")
        case Cure.CHECK_AGAIN:
            return Say(f"checking again {f'after {cause}' if cause else 'with the new nodes'}")
        case Cure.DROP_NODE:
            return warning(f"going on without a node that failed its check: {cause}")
        case Cure.REGROUP:
            return Say(f"restarting with other nodes after {cause}")
    if cause and step.counts:
        return Say(f"{count} after {cause.in_full()}")
    if cause and cause.cause is Cause.PAUSED:
        return Say("restarting, since the time limit has grown")
    return Say("restarting, as safelaunch-ctl has asked")


def describe_end(step: NextStep, policy: Policy) -> str:
    """Empty where the root cause says it all."""
    finding, lacking = step.finding, "running step" if step.lack is Lack.STEP else "spare"
    match step.lack:
        case Lack.NODES:
            return NONE_CAN_COME
        case Lack.TIME:
            return "requeueing, since the time limit is near"
        case Lack.BATCH_HOST:
            return f"requeueing, since SLURM has taken the batch host, {policy.batch_host}"
        case Lack.PROGRESS:
            return "not requeued, since it has made no progress in this whole allocation"
        case Lack.RESTARTS:
            return f"stopping, since --max-restarts is {policy.max_restarts}"
        case Lack.SPARE | Lack.STEP if step.cure is Cure.REQUEUE:
            why = f", since {describe_ground(finding)}" if finding else ""
            return f"requeueing with no {lacking} left{why}"
        case Lack.SPARE | Lack.STEP:
            return f"stopping, since no {lacking} is left and {policy.no_requeue}"
    if finding is None or finding.blame not in (Blame.CODE, Blame.CHECKPOINT, Blame.OUTAGE):
        return ""
    whose = ": it is the code or the data" * _is_scripts_doing(step)
    return f"stopping{whose}, since {describe_ground(finding)}"


def describe_ground(finding: Finding) -> str:
    nodes = finding.nodes or finding.seen_on
    return GROUNDS[finding.ground].format(
        nodes=some_of(nodes) or "a node",
        are="are" if len(nodes) > 1 else "is",
        count=finding.count,
        time=duration(finding.lasted),
    )


def _describe_cure(step: NextStep, finding: Finding, moves: Moves) -> str:
    names, newcomers = some_of(finding.nodes), some_of(moves.newcomers)
    swap = f"swapping {newcomers} in for {names}"
    match step.cure:
        case Cure.EXCHANGE:
            return f"exchanging the ranks of {names} and {moves.partner}"
        case Cure.TRY_SPARE:
            return f"trying {newcomers} in place of {names}"
        case Cure.SWAP:
            return swap
        case Cure.SHRINK:
            shrink = f"going on with {counted(moves.nodes_left, 'node')} and no spare"
            return f"{swap}, and {shrink}" if newcomers else shrink
    if step.set_aside:
        return printable(f"setting {step.set_aside.path} aside and restarting")
    return "restarting in place"


def _is_scripts_doing(step: NextStep) -> bool:
    """A failed check is not, nor the store's death."""
    is_unsigned = step.failure and step.failure.sign in (Sign.NONE, Sign.SCRIPT_BLAMES_NODE)
    return bool(is_unsigned and step.cause and step.cause.cause is not Cause.STORE_DIED)
