"""Starts one agent on each node of a SLURM allocation, through srun."""

import os
import signal
import subprocess

from msgspec.structs import replace

from safelaunch.cli import settings
from safelaunch.start import srun_plan
from safelaunch.start.head_link import HeadLink
from safelaunch.start.request import Request
from safelaunch.start.srun_plan import Srun
from safelaunch_agent.model.job_spec import FORWARDED_SIGNALS, Rendezvous
from safelaunch_agent.model.notices import warning
from safelaunch_agent.model.wording import exit_code, signal_name
from safelaunch_agent.net import ip, slurm_proxy
from safelaunch_agent.output.console import say_now
from safelaunch_agent.slurm import commands
from safelaunch_agent.slurm.allocation import Allocation
from safelaunch_agent.system import linux


def run(request: Request, allocation: Allocation) -> int:
    planned, size, name = srun_plan.plan(request, allocation), request.size, request.options.rdzv_id
    if request.options.dry_run:
        spec = request.spec(Rendezvous(size.least, size.most, name, name), planned.options)
        return request.show(spec, f"the agents are started with:\n  {planned.describe()}")

    stop_signals = settings.stop_signals(request.options)
    link = HeadLink(linux.not_ignored([*stop_signals, *FORWARDED_SIGNALS]))
    process = _start(planned, link, allocation.job_id)
    for number in link.signals_until_exit_of(process, request.timeouts.last_straggler):
        if number in stop_signals:
            link.note_stop()
        passed_on = link.pass_on(number) or commands.signal_step(
            allocation.plain_id, planned.step_name, number
        )
        if not passed_on and number in stop_signals:
            say_now(f"stopped: received {signal_name(number)} while no step was running")
            process.terminate()
            process.wait()
            return 128 + number
    if request.options.agent_prefix and link.exit_code is None and not process.returncode:
        say_now(warning("no agent has reported; check that --agent-prefix runs its arguments"))
    # srun gives the highest code of all, which may be that of a node that the job did without.
    return exit_code(process.returncode) if link.exit_code is None else link.exit_code


def _start(planned: Srun, link: HeadLink, job: str) -> "subprocess.Popen[bytes]":
    may_be_contained = planned.options.srun_args or planned.options.agent_prefix
    for_proxy = ip.listen(0) if may_be_contained else None
    proxy_port = ip.port_of(for_proxy) if for_proxy else None
    handed = replace(planned.handover, port=link.port, token=link.token, proxy_port=proxy_port)
    parent = os.getpid()
    # In a session of its own, so that Ctrl-C reaches the agents once, through us.
    process = subprocess.Popen(
        planned.command,
        env=planned.environment(handed),
        start_new_session=True,
        preexec_fn=lambda: linux.signal_at_parents_death(signal.SIGTERM, parent),
    )
    if for_proxy:
        slurm_proxy.serve(for_proxy, handed.secret, job)
    return process
