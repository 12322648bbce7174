"""The keys of the agents' channel: from the user's secret, or from one that munge carries."""

import secrets
from collections.abc import Callable

from safelaunch_agent.model.incidents import EXIT_FAILURE
from safelaunch_agent.model.job_spec import Check, JobSpec
from safelaunch_agent.model.launch_error import LaunchError
from safelaunch_agent.model.messages import Greeting
from safelaunch_agent.net.encryption import Keys
from safelaunch_agent.slurm import munge
from safelaunch_agent.system.tasks import in_thread

GIVE_ONE = "give all nodes the same SAFELAUNCH_SECRET or --secret-file"


async def for_head(spec: JobSpec, say: Callable[[str], None]) -> Keys | None:
    if spec.secret:
        return Keys.from_secret(spec.secret)
    why = ""
    if spec.seals_secret:
        secret = secrets.token_bytes(32)
        try:
            return Keys.from_secret(secret, await in_thread(munge.seal, secret))
        except munge.MungeError as error:
            why = f" ({error})"
    if spec.check is Check.ONLY and spec.rendezvous.max_nodes > 1:
        say(f"the agents' channel is open to whoever can reach it{why}; to close it, {GIVE_ONE}")
    return None


async def secret_for(greeting: Greeting, given: bytes | None) -> bytes | None:
    if given or not greeting.sealed_secret:
        return given
    try:
        return await in_thread(munge.unseal, greeting.sealed_secret)
    except munge.MungeError as error:
        text = f"cannot read the secret that {greeting.host} has sealed with munge ({error})"
        raise LaunchError(f"{text}; {GIVE_ONE}", EXIT_FAILURE) from None
