import sys

from harness import without_torch


@without_torch
def test_a_head_that_refuses_the_guard_does_not_hold_up_its_clean_up(lab):
    """After a refused handshake, as with another job on that port, ZeroMQ takes no message."""
    script = lab.script("""
        import zmq
        from safelaunch_agent.net import agent_killed, channel
        head = channel.open_socket(zmq.ROUTER)
        port = head.bind_to_random_port("tcp://127.0.0.1")
        agent_killed.REPEAT_AFTER = 0
        keys = zmq.curve_keypair()
        with agent_killed.announce(("127.0.0.1", port), "node", keys) as say_still_at_work:
            for _ in range(2 * channel.SEND_QUEUE):
                say_still_at_work()
            print("cleaned up")
    """)
    run = lab.command(sys.executable, script)
    assert (run.finish(), run.output) == (0, "cleaned up\n")
