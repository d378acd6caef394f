# shellcheck shell=bash disable=SC2016,SC2154
echo "== the nodes that a waiting job needs"
sizes=(-n4 -n5 '-n2 -c3' '-n4 -c2' '-N2 -n2')
# Slurm 24.11 rounds this estimate down to one node, which cannot hold the tasks. 22.05 rounds it up.
since 24.11 || sizes+=('-n3 -c2')
for size in "${sizes[@]}"; do
    # shellcheck disable=SC2086
    submit -H $size --wrap true
    try squeue -h -j "$id" -o %D
    try scancel "$id"
done

echo "== a reservation's name"
start=$(date -d tomorrow +%FT21:00)
if is_slurm; then
    scontrol create reservation ReservationName=course "StartTime=$start" Duration=30 Nodes=n2 Users=root
else
    anthill reserve --name course --at "$start" --for 30m --on n2
fi >booked 2>>errors
try sh -c 'scontrol show reservation course | grep -o "ReservationName=[^ ]*"'
try sbatch --reservation nowhere --wrap true
submit --reservation course -t 5 --wrap true
try squeue -h -j "$id" -o %v
try scancel "$id"
await "$id" CANCELLED
if is_slurm; then scontrol delete ReservationName=course; else anthill reservation release "$(<booked)"; fi >/dev/null 2>>errors
