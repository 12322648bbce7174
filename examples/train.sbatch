#!/bin/bash
#SBATCH --nodes=2
exec safelaunch --nnodes auto train.py "$@"
