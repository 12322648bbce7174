"""`--local-cluster`: every node's agent on this machine, each in a process of its own."""

import os
import select
import signal
import time
import traceback
import uuid
from dataclasses import replace

from safelaunch.cli.options import Options
from safelaunch.cli.rendezvous import Size, parse_endpoint
from safelaunch_agent.daemon.agent import run_agent
from safelaunch_agent.model.incidents import EXIT_FAILURE
from safelaunch_agent.model.job_spec import FORWARDED_SIGNALS, LARGEST_NUMBER, JobSpec, Rendezvous
from safelaunch_agent.model.launch_error import LaunchError
from safelaunch_agent.model.notices import error_notice
from safelaunch_agent.model.timeouts import POLL
from safelaunch_agent.model.wording import exit_code
from safelaunch_agent.net import ip
from safelaunch_agent.output import turns
from safelaunch_agent.output.console import say_now
from safelaunch_agent.process import descriptors
from safelaunch_agent.system import linux
from safelaunch_agent.system.signals import CaughtSignals

LOOPBACK = "127.0.0.1"


def plan(options: Options, size: Size) -> Rendezvous:
    if options.rdzv_endpoint or options.master_addr or options.node_rank is not None:
        raise LaunchError("--local-cluster places the nodes itself; drop the address and node rank")
    _, port = parse_endpoint(f"{LOOPBACK}:{options.master_port or 0}", None)
    return Rendezvous(
        size.least,
        size.most,
        job_id=uuid.uuid4().hex,
        run_id=options.rdzv_id or uuid.uuid4().hex,
        ports=(port,),
        static=port != 0,
        loopback_only=True,
        agents=size.most,
    )


def run(spec: JobSpec) -> int:
    rendezvous = spec.rendezvous
    port, nodes = rendezvous.ports[0], rendezvous.max_nodes
    descriptors.check_limit(spec, rendezvous.min_nodes)  # else the others would await the head
    try:
        listener = ip.listen(port, LOOPBACK)
    except OSError:
        raise LaunchError(
            f"port {port} is already in use; drop --master-port", EXIT_FAILURE
        ) from None

    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    passed_on = linux.not_ignored([*spec.stop_signals, *FORWARDED_SIGNALS])
    # Until they are caught, in each agent and here.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD, *passed_on])
    rendezvous = replace(rendezvous, ports=(ip.port_of(listener),))
    agents: dict[int, list[int]] = {}  # their keys to the output, by pid
    for index in range(nodes):
        place = replace(
            rendezvous,
            is_head=index == 0,
            node_rank=index if rendezvous.min_nodes == nodes else None,
            listener_fd=listener.fileno() if index == 0 and (port or nodes > 1) else None,
        )
        outcome_file = None if index else spec.outcome_file
        keys = [each.new_key() for each in (turns.at_stdout, turns.at_stderr)]
        agents[_fork_agent(replace(spec, rendezvous=place, outcome_file=outcome_file))] = keys
        listener.close()
    return _await_agents(agents, CaughtSignals(passed_on), spec.timeouts.last_straggler)


def _fork_agent(spec: JobSpec) -> int:
    parent = os.getpid()
    if pid := os.fork():
        return pid
    status = EXIT_FAILURE
    try:
        os.setsid()  # so that Ctrl-C arrives once, through us
        linux.signal_at_parents_death(signal.SIGTERM, parent)
        status = run_agent(spec)
    except LaunchError as error:
        say_now(error_notice(error))
        status = error.exit_code
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _await_agents(agents: dict[int, list[int]], signals: CaughtSignals, patience: float) -> int:
    """The head's exit code. It leaves last, so an agent that stays after it must be frozen."""
    head, running, status = next(iter(agents)), set(agents), EXIT_FAILURE
    deadline = None
    while running:
        left = None if deadline is None else max(deadline - time.monotonic(), POLL)
        numbers = signals.take() if select.select([signals], [], [], left)[0] else [signal.SIGKILL]
        for pid in sorted(running):
            for number in numbers:
                os.kill(pid, number)  # it is there until we have reaped it
            if (reaped := os.waitpid(pid, os.WNOHANG | os.WUNTRACED))[0]:
                for key in agents[pid]:
                    turns.take_away(key)
                if os.WIFSTOPPED(reaped[1]):
                    continue
                running.remove(pid)
                if pid == head:
                    status = exit_code(os.waitstatus_to_exitcode(reaped[1]))
                    deadline = time.monotonic() + min(patience, LARGEST_NUMBER)
    return status
