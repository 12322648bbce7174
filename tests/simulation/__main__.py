"""Runs many simulated jobs, or tells the story of one."""

import argparse
import collections
import multiprocessing
import sys
import traceback

from simulation.transcript import Transcript
from simulation.world import World


def outcome(seed):
    try:
        world = World(seed).run()
    except Exception as error:
        print(f"seed {seed}: {error!r}", flush=True)
        return "BROKEN"
    if world.head.verdict is None:
        return "head killed"
    return world.head.verdict.root_cause.cause.value if world.head.verdict.root_cause else "success"


def main():
    parser = argparse.ArgumentParser(prog="scripts/simulate", description=__doc__)
    parser.add_argument("--schedules", type=int, default=100_000)
    parser.add_argument("--replay", type=int, metavar="SEED")
    args = parser.parse_args()
    if args.replay is not None:
        transcript = Transcript()
        try:
            World(args.replay, transcript).run()
        except Exception:
            transcript.lines.append(traceback.format_exc(limit=-2))
            return 1
        finally:
            print(transcript)
        return 0
    with multiprocessing.Pool() as pool:
        outcomes = collections.Counter(pool.imap_unordered(outcome, range(args.schedules), 100))
    print(f"{outcomes['BROKEN']} of {args.schedules} schedules broke a promise: {dict(outcomes)}")
    return int(outcomes["BROKEN"] > 0)


if __name__ == "__main__":
    sys.exit(main())
