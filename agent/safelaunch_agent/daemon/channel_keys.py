"""The keys of the agents' channel: from the user's secret, from one that munge carries, or open."""

import contextlib
import secrets

from safelaunch_agent.model.greeting import Greeting, Secret
from safelaunch_agent.model.incidents import EXIT_FAILURE
from safelaunch_agent.model.job_spec import Check, JobSpec
from safelaunch_agent.model.launch_error import LaunchError
from safelaunch_agent.model.notices import Sayer
from safelaunch_agent.model.wording import GIVE_SECRET
from safelaunch_agent.net.encryption import HeadKeys, Keys
from safelaunch_agent.slurm import config, munge
from safelaunch_agent.system.tasks import in_thread


async def expected_secret(spec: JobSpec) -> Secret:
    """From what this node knows by itself, since a false head would say that there is none."""
    if spec.secret:
        return Secret.GIVEN
    return Secret.MUNGES if spec.seals_secret and await in_thread(munge.works) else Secret.NONE


async def for_head(spec: JobSpec, say: Sayer) -> HeadKeys:
    if spec.secret:
        return HeadKeys(spec.secret)
    secret, sealed, why = secrets.token_bytes(32), None, ""
    has_peers = spec.rendezvous.max_nodes > 1
    # Also for an open job: a node from a larger allocation than ours insists on munge's secret.
    if spec.seals_secret or (has_peers and config.is_on_this_machine()):
        try:
            sealed = await in_thread(munge.seal, secret)
        except munge.MungeError as error:
            why = f" ({error})" if spec.seals_secret else ""
    is_open = not (sealed and spec.seals_secret)
    if is_open and has_peers and spec.check is Check.ONLY:
        say(f"the agents' channel is open to whoever can reach it{why}; to close it, {GIVE_SECRET}")
    return HeadKeys(secret, sealed, is_open)


async def for_node(greeting: Greeting, given: bytes | None, expected: Secret) -> Keys:
    """For a head whose greeting has met with no objection."""
    if given:
        return Keys.from_secret(given)
    if greeting.public_key and expected is Secret.NONE:
        return Keys.for_open_head(greeting.public_key)
    try:
        return Keys.from_secret(await in_thread(munge.unseal, greeting.sealed_secret or ""))
    except munge.MungeError as error:
        text = f"cannot read the secret that the head has sealed with munge ({error})"
        raise LaunchError(f"{text}; {GIVE_SECRET}", EXIT_FAILURE) from None


async def for_explaining(greeting: Greeting, given: bytes | None) -> Keys:
    """For a head that we will not join. If they are wrong, it notes that a connection failed."""
    with contextlib.suppress(LaunchError):
        if greeting.public_key or greeting.sealed_secret:
            return await for_node(greeting, None, Secret.NONE)
    return Keys.from_secret(given or b"")
