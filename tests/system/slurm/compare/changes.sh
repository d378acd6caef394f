# shellcheck shell=bash disable=SC2016,SC2154
echo "== changes to jobs and nodes"
submit -H -J before -t 10 --wrap true
first=$id
submit -H -a 1-4%1 -t 5 --wrap true
array=$id
try scontrol update "JobId=$first" Name=after TimeLimit=20:30 NumTasks=2 NumNodes=2
try scontrol update job "$first" TimeLimit+=9
try scontrol update "JobId=$array" ArrayTaskThrottle=3 Partition=short "Dependency=afterany:$first"
try squeue -h -S i -j "$first,$array" -o '%i|%j|%P|%l|%D|%E'
try scontrol update "JobId=$first" "Dependency=afterok:$array"
try scontrol update "JobId=$array" Dependency=
try scontrol update "JobId=$first" TimeLimit=-40
try scontrol update "JobId=$first" Partition=nowhere
try scontrol update "JobId=$first" Colour=red
try scontrol update JobId=999999 TimeLimit=5
try scontrol update "JobId=$first" QOS=high
try squeue -h -j "$first" -o %q
try scontrol suspend "$first"
try squeue -h -S i -j "$first,$array" -o '%i|%l|%E'
submit --begin now+1hour --wrap true
try scontrol top "$id"
try scontrol update "JobId=$id" Priority=0
try squeue -h -j "$id" -o %Q
try scancel "$first" "$array" "$id"

submit -w n1 -t 1 --wrap 'echo >extended; exec sleep 600'
await_file extended
try scontrol update "JobId=$id" TimeLimit=+59
try scontrol update "JobId=$id" Partition=short
try scontrol suspend "$id"
try squeue -h -j "$id" -o '%T|%l'
try scontrol resume "$id"
try squeue -h -j "$id" -o '%T|%l'
try scancel "$id"
await_empty_queue

try scontrol update NodeName=n2 State=DRAIN
try scontrol update NodeName=n2 State=DRAIN 'Reason=new disk'
try sinfo -h -p short -o '%T|%E'
try scontrol update NodeName=n2 State=UNDRAIN
try scontrol update NodeName=n9 State=RESUME
try scontrol show reservation
try sh -c 'scontrol show reservation r999 >/dev/null'

start=$(date -d tomorrow +%FT23:00)
if is_slurm; then
    scontrol create reservation ReservationName=disks "StartTime=$start" Duration=30 Nodes=n2 Users=root Flags=maint
else
    anthill reserve --maintenance --name disks --at "$start" --for 30m --on n2
fi >booked 2>>errors
try sh -c 'scontrol show reservation disks | tr " " "\n" | grep -E "^(StartTime|Duration|Nodes|NodeCnt|CoreCnt|TRES|Users|State)="'
if is_slurm; then scontrol delete ReservationName=disks; else anthill reservation release "$(<booked)"; fi >/dev/null 2>>errors
