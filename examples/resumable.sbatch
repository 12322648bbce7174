#!/bin/bash
#SBATCH --nodes=2 --time=60 --requeue --open-mode=append
exec safelaunch --nnodes auto --warn-before 120 --requeue resumable.py "$@"
