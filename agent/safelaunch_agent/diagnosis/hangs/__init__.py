"""The head finds who waits for whom. Start at `watch.py`.

The nodes' snapshots become one `job_snapshot`, its waits are grouped into `shared_waits`, and those
are followed to `stalls`. `deadlock` looks for a proof, and `limits` decides whether the job ends.
"""
