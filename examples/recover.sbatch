#!/bin/bash
#SBATCH --nodes=3 --no-kill --requeue --open-mode=append
exec safelaunch --nnodes 2 --recover resumable.py "$@"
