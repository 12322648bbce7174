"""Under etcd, nodes that lose the head meet again. The simulation ends where they could start."""

from safelaunch_agent.model import events

POLL = 1.0


class Etcd:
    def __init__(self, world):
        self._world = world
        self.reaches_head = True
        self._poll()

    def _poll(self):
        head = self._world.head
        if head.running and self.reaches_head:
            head.handle(events.BackendAnswered())
            self._world.after(POLL, self._poll)

    def node_concludes(self, host):
        world, node = self._world, host.machine
        meets_again = world.least < world.size or node.restarts < world.restarts
        if node.has_lost_head and host.verdict.root_cause and meets_again and host.placements:
            world.after(node.head.time_until_leases_end(host.clock()), self._new_head_starts)

    def _new_head_starts(self):
        world = self._world
        if world.only_fault("the_head_is_isolated", "the_head_dies_beside_a_frozen_agent"):
            for host in world.hosts.values():
                assert not host.runs_script, f"{host.name} runs beside the new head's attempt"


def the_head_is_isolated(world, host):
    world.etcd.reaches_head = False
    for name in world.hosts.keys() - {"node0"}:
        world.for_good |= {(name, "node0"), ("node0", name)}
    world.cuts |= world.for_good
    for rank in world.head.host.live_ranks:
        rank.outlast_leases()


def the_head_dies_beside_a_frozen_agent(world, host):
    world.head.host.kill(with_guard=False)
    host.pause()
    world.after(14, host.resume)


ETCD_FAULTS = [the_head_is_isolated, the_head_dies_beside_a_frozen_agent]
