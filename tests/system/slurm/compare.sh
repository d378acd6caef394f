#!/usr/bin/env bash
# Prints what Slurm's commands say and do on two nodes of four CPUs, with job ids and times masked.
# The output must be the same under a real Slurm and under Anthill. docs/slurm.md lists what is left out.
#
#   compare.sh RELEASE     RELEASE is the real Slurm's, such as 24.11.5, on both sides of the comparison
# shellcheck disable=SC2016
export LC_ALL=C
release=$1
ids=()

# Masks times and the working directory, and replaces each job id with J and the id's index in $ids.
blot() {
    local script='s/[0-9]{4}-[0-9]{2}-[0-9]{2}T[0-9:]{8}/TIME/g; s|'$PWD'|DIR|g'
    for place in "${!ids[@]}"; do script+="; s/(^|[^0-9])${ids[place]}([^0-9]|\$)/\\1J$place\\2/g"; done
    sed -E "$script"
}
# Prints a command's standard output and exit status. Slurm and Anthill word their errors differently,
# so standard error is not compared.
try() {
    echo "\$ $*" | blot
    "$@" >out 2>>errors
    echo "status $?" >>out
    blot <out
}
submit() {
    id=$(sbatch --parsable "$@" 2>>errors)
    echo "sbatch $* gave status $?" | blot
    ids+=("${id:-none}")
}
await() {
    for _ in {1..600}; do
        [[ $(sacct -nXP -j "$1" -o state | cut -d' ' -f1 | sort -u) != "$2" ]] || return 0
        sleep 0.1
    done
    echo "job $1 never was $2"
}
# Succeeds if the real Slurm is of this release or a later one.
since() { printf '%s\n' "$1" "$release" | sort -VC; }
# Succeeds on the real Slurm's side. Only what prepares for a comparison may depend on this.
is_slurm() { [[ -n ${SLURM_CONF-} ]]; }
# Runs Anthill's own command, to which sbatch is a link on its side.
anthill() { "$(realpath "$(command -v sbatch)")" "$@"; }
# save_json NAME COMMAND... saves what a command prints with --json. The test compares it field by field.
save_json() { "${@:2}" --json >"$1.json" 2>>errors || echo "$2 --json failed"; }
await_empty_queue() { for _ in {1..600}; do [[ -n $(squeue -h) ]] || return 0; sleep 0.1; done; }
await_file() { for _ in {1..600}; do [[ -s $1 ]] || { sleep 0.1 && continue; }; return; done; }

cat >variables <<'EOF'
#!/bin/sh
for name in JOB_ID JOBID JOB_NAME JOB_NODELIST NODELIST JOB_NUM_NODES NNODES NTASKS NPROCS TASKS_PER_NODE NTASKS_PER_NODE \
    JOB_CPUS_PER_NODE CPUS_PER_TASK PROCID LOCALID NODEID GTIDS SUBMIT_DIR SUBMIT_HOST JOB_PARTITION JOB_USER JOB_UID MEM_PER_NODE \
    STEP_ID STEP_NODELIST STEP_NUM_NODES STEP_NUM_TASKS STEP_TASKS_PER_NODE RESTART_COUNT "$@"; do
    line="$line $name=$(printenv "SLURM_$name")"
done
echo "$SLURMD_NODENAME$line"
EOF
cat >parallel.sh <<'EOF'
#!/bin/bash
#SBATCH -N 2 --ntasks=3   # a comment
#SBATCH --job-name="two nodes" --time 90:10
#SBATCH --mem=200mb --comment 'a b' -o %x-%j.out -e err-%N-%u-%t-%a.txt
echo "$# $1"; echo complaint >&2
./variables CPUS_ON_NODE
srun -l ./variables | sort
srun -N2 -n2 -o step-%s-%t-%n-%N.txt ./variables
srun -n1 -N1 -w n2 ./variables
srun --ntasks-per-node=1 -n2 hostname | sort
echo typed | srun -N1 -n1 cat
srun sh -c 'exit $SLURM_PROCID' 2>/dev/null; echo "highest $?"
srun -N1 -n1 sh -c 'kill -9 $$' 2>/dev/null; echo "killed $?"
scontrol show hostnames
exit 3
EOF
cat >signalled.sh <<'EOF'
#!/bin/bash
trap 'echo script >>heard' USR1
srun bash -c 'trap "echo task >>heard" USR2; echo >ready; while :; do sleep 0.1; done' &
while :; do sleep 0.1; done
EOF
chmod +x variables

echo "== an idle cluster"
try sinfo
try sinfo -s
try sh -c 'sinfo -N | sort'
try sinfo -o %P
try sinfo -h -p main -o '%R|%a|%l|%D|%T|%N|%c|%C|%F|%G|%f'
try sinfo -n n2 -t idle -O 'partitionname:.8,nodelist:6,cpus:|'
try scontrol show hostnames 'n[08-10],b,a[2,1]'
try scontrol show hostlist n1,n2,n3,m1
try scontrol show hostlistsorted n3,n1,n2
try sh -c 'scontrol -o show partition short | tr " " "\n" | grep -E "^(PartitionName|Default|MaxTime|MaxNodes|Nodes|State|TotalCPUs|TotalNodes)=" | sort'
try sh -c 'scontrol show node n1 | tr " " "\n" | grep -E "^(NodeName|CPUAlloc|CPUTot|State|Partitions|Gres)=" | sort'
try sh -c 'scontrol show config | grep -E "^MinJobAge"'

echo "== a parallel job"
submit -W parallel.sh 'one argument'
try cat "two nodes-$id.out" err-n1-root-0-4294967294.txt step-1-0-0-n1.txt step-1-1-1-n2.txt
await "$id" FAILED
# If a step reaches Slurm 22.05's database before its job, the job's row is filled in up to 5 s later.
for _ in {1..600}; do [[ $(sacct -nXP -j "$id" -o jobname) == allocation ]] || break; sleep 0.1; done
try sacct -XP -j "$id" -o jobid,jobidraw,jobname,partition,user,uid,group,alloccpus,reqcpus,nnodes,nodelist,reqmem,timelimit,timelimitraw,state,exitcode,alloctres,workdir,comment,submit,start,end
try sacct -X --job "$id" --format=state%20,jobname%-5,exitcode,nodelist
try sh -c 'sacct -nP -j "$0" -o jobid,jobname,state,exitcode | head -2' "$id"
try squeue -t all -j "$id" -o '%i|%A|%j|%u|%P|%T|%t|%D|%C|%l|%m|%N|%B|%R|%r|%k|%Z|%S|%e|%V|%F|%K'
try squeue -h -t all -j "$id" -O 'name:.12,numtasks:3,tres-alloc:|'
# From 23.02 on, Slurm prints CODE:SIGNAL for the wait status.
try sh -c 'echo $(($(squeue -h -t all -j "$0" -O exit_code | sed "s/:/ * 256 + /")))' "$id"
try sh -c 'scontrol show job "$0" | tr " " "\n" | grep -E "^(JobId|UserId|JobState|Reason|ExitCode|TimeLimit|Partition|NodeList|BatchHost|NumNodes|NumCPUs|NumTasks|WorkDir|Restarts)=" | sort' "$id"

echo "== an array"
submit -W -w n1 -a 1-5:2 -c 2 --wrap 'env | grep ^SLURM_ARRAY | sort; echo $SLURM_CPUS_PER_TASK $SLURM_JOB_NAME; exit $SLURM_ARRAY_TASK_ID'
try cat "slurm-${id}_1.out" "slurm-${id}_5.out"
for index in 1 3 5; do await "${id}_$index" FAILED; done
try sh -c 'sacct -X -o JobID,State,NodeList,ExitCode --parsable2 -j "$0" | sort' "$id"
try sacct -nXP -j "${id}_5" -o jobid,jobidraw

echo "== jobs that wait"
submit -H -a 1-5,9%2 -J averylongjobname -t 0-2 --wrap true
held=$id
submit -w n2 -J sleeper --no-requeue signalled.sh
running=$id
await_file ready
submit -d "afterok:$running" --wrap true
dependent=$id
submit --begin now+1hour -p short -t 5 --wrap true
late=$id
await "$running" RUNNING
for _ in {1..100}; do [[ $(squeue -h -o %r | grep -c None) == 1 ]] && break; sleep 0.1; done
try squeue -S i -o '%.18i %.9P %.8j %.8u %.2t %.6D %R'
try squeue -h -S -i -o '%i|%T|%l|%E|%K'
try squeue --noheader -o '%i %t' -t all -u root --name sleeper
try squeue -h -r -j "$held" -S i -o '%i %K'
try squeue -h -j "${held}_3" -o '%i %K'
try squeue -h -j "${held}_3,${held}_4" -o '%i %K'
try sinfo -h -N -p main -o '%N %t %C'
try scontrol hold "$late"
try squeue -h -j "$late" -o '%T'
try scancel --signal USR2 "$running"
await_file heard
try scancel -b "$running" -s USR1
for _ in {1..100}; do grep -q script heard && break; sleep 0.1; done
try cat heard
try scontrol requeue "$running"
try scancel "${held}_[2-3]"
try squeue -h -j "$held" -o %i
try scancel "$held" "$dependent" "$late"
try scancel --name sleeper
await "$running" CANCELLED
try sh -c 'sacct -nXP -j "$0" -o exitcode,state | cut -d" " -f1' "$running"

echo "== the environment, files and signals"
mkdir below
echo before >below/kept
KEPT=1 LOST=1 submit -W -w n1 -D below --export=KEPT,SET=2 -o kept --open-mode=append -i ../ready --wrap 'echo $KEPT,$LOST,$SET $PWD; wc -c; kill -9 $$'
try cat below/kept
await "$id" FAILED
try sacct -nXP -j "$id" -o state,exitcode
SBATCH_JOB_NAME=from-a-variable submit -W -N2 --ntasks-per-node 2 -o per-node --wrap ./variables
try cat per-node
submit -W -N1 -x n1 --exclusive -o whole --wrap './variables CPUS_ON_NODE; srun hostname'
try cat whole
try sh -c 'printf "#!/bin/sh\nexit 0\n" | sbatch -W -o /dev/null | tr -d 0-9'

echo "== srun and salloc"
try sh -c 'srun -N2 -l hostname | sort'
try srun -w n2 sh -c 'echo $SLURM_JOB_NAME $SLURM_PROCID $SLURM_NTASKS $SLURM_JOB_NODELIST; exit 7'
try salloc -N2 -n2 sh -c 'echo $SLURM_JOB_NAME $SLURM_NTASKS $SLURM_JOB_NODELIST $SLURM_TASKS_PER_NODE; hostname; srun hostname | sort; srun -N1 -n1 printenv SLURM_STEP_ID; exit 4'

# Each part begins and ends with an empty queue, and with both nodes up.
for part in "$(dirname "$0")"/compare/*.sh; do
    await_empty_queue
    for _ in {1..600}; do [[ $(sinfo -h -o %t | sort -u) != idle ]] || break; sleep 0.1; done
    # shellcheck source=/dev/null
    source "$part"
done

echo "== mistakes"
echo 'echo no interpreter' >plain
printf '#!/bin/sh\n#SBATCH stray\n' >stray
try sbatch plain
try sbatch stray
try sbatch missing
try sbatch --nonsense --wrap true
try sbatch -t soon --wrap true
try sbatch -p nowhere --wrap true
try sbatch -c 100 --wrap true
try srun --nonsense true
try srun -p nowhere true
try salloc --nonsense
try squeue -j 999999
try scancel 999999
try scancel
try scancel -s USR1 "$running"
try scontrol show job 999999
try scontrol hold 999999
try sacct -j 999999
try sacct -o nonsense
try sacct -nu root -o Account%256 '|' tail -1
