# shellcheck shell=bash disable=SC2016,SC2154
# Classes of service, licenses, several partitions, a range of nodes, and dependencies on a start
# and on corresponding tasks.
echo "== classes, licenses and choices"
try sacctmgr -nP show qos high format=name,maxwall,maxjobspu,maxtres
submit -H -a 1-2 --wrap true
first=$id
submit -H -p main,short -t 5 -q high -L cad:2 --tmp 10M -d "after:$first+5" --wrap true
held=$id
try squeue -h -j "$held" -o '%P|%q|%W|%d'
submit -H -a 1-2 -d "aftercorr:$first" --wrap true
# Slurm may or may not have split the array into its tasks yet.
try sh -c 'squeue -h -j "$0" -o %E | sort -u' "$id"
try scancel "$id" "$held" "$first"
# Only one count of the range fits. Given a choice, Slurm does not always take the most nodes.
submit -W -N2-3 --ntasks-per-node 2 -L cad:2 -o range \
    --wrap 'echo $SLURM_JOB_PARTITION $SLURM_NNODES $SLURM_NTASKS; scontrol show licenses'
try cat range
try sbatch -L cad:4 --wrap true
try sbatch -L nothing --wrap true
try sbatch -p main,nowhere --wrap true
try sbatch --tmp 1000T --wrap true
