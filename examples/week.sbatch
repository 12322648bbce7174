#!/bin/bash
#SBATCH --nodes=3 --time=240 --no-kill --requeue --open-mode=append
exec safelaunch --nnodes 2 --recover --warn-before 120 --checkpoint-dir out huggingface.py out 100000
