# shellcheck shell=bash disable=SC2016,SC2154
# Dry runs, priorities, reports, mail fields, JSON, and the options of newer releases.

echo "== dry runs"
try sh -c 'sbatch --test-only -N2 -n4 --wrap true 2>&1 | sed -E "s/Job [0-9]+/Job N/"'
try sh -c 'srun --test-only -p short -t 5 -c2 true 2>&1 | sed -E "s/Job [0-9]+/Job N/"'
try sbatch --test-only -c 100 --wrap true
try sbatch -x nowhere --wrap true

echo "== a drained node, and a job that waits for it"
try scontrol update NodeName=n2 State=drain Reason=a-fan
try sinfo -R
try sinfo -hRl
try sh -c 'scontrol show node n2 | grep -o "Reason=.*"'
submit -p short -t 5 -J waiter --mem 64 --mail-type=END,FAIL --mail-user=a@example.org --wrap true
try sprio -o '%.9r %.8u' -j "$id"
try sprio -h -o %i -u root -p short
try sh -c 'scontrol show job "$0" | grep -o "MailUser=.*"' "$id"
# The two weigh priorities on different scales, so only the order is compared.
waiter=$id
submit -p short -t 5 --mem 64 --nice=-100 --wrap true
for _ in {1..600}; do [[ $(sprio -h -o %i | wc -l) != 2 ]] || break; sleep 0.1; done
try sprio -h -S -Y -o %i
try squeue -h -S -p -o %i
try scancel "$id"
id=$waiter
try scontrol uhold "$id"
try sprio -h -o %i
try squeue -h -j "$id" -o %Q
if since 24.11; then
    try sh -c 'sinfo -l | tail -n +2 | sort'
    try sh -c 'scontrol show job "$0" | grep -oE "(Req|Alloc)TRES=.*"' "$id"
    await "$id" PENDING
    save_json held squeue -j "$id"
    save_json drained sinfo -p short
fi
try scancel "$id"
try scontrol update NodeName=n2 State=resume

echo "== reports"
period=(start=2019-01-01 end=2019-01-02)
try sreport cluster AccountUtilizationByUser "${period[@]}" -P
try sreport cluster UserUtilizationByAccount "${period[@]}" -P -t hourper -T cpu,mem
try sreport user top "${period[@]}" topcount=3 -P -t percent
try sh -c 'sreport -P cluster utilization "$@" format=cluster,allocated,idle,reported | head -5' sh "${period[@]}"
try sreport cluster nonsense

if since 24.11; then
    echo "== newer options"
    try sh -c 'sreport job sizesbyaccount "$@" grouping=2,4 | head -6' sh "${period[@]}"
    submit -W -w n1 --mem 64 -t 5 --tres-per-task=cpu=2 --extra=more -o made/for/it \
        --wrap 'echo $SLURM_CPUS_PER_TASK $SLURM_TRES_PER_TASK; srun -n1 true; exit 3'
    try cat made/for/it
    try sh -c 'scontrol show job "$0" | grep -o "Extra=[a-z]*"' "$id"
    await "$id" FAILED
    try squeue -h -t all -j "$id" -O exit_code
    save_json failed squeue -t all -j "$id"
    save_json accounted sacct -j "$id"
fi
