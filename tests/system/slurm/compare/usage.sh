# shellcheck shell=bash disable=SC2016,SC2154
# The figures of sreport. Jobs that run now would not take the same time on both sides, so both get
# the same records of past jobs. Two of the jobs cross an edge of the reports' period.
echo "== usage"
cat >past <<'EOF'
JobID|User|Account|Partition|State|Start|ElapsedRaw|NodeList|NCPUS
1|bin|lab|main|COMPLETED|2019-06-01T01:30:00|7200|n1|1
2|daemon|lab|main|COMPLETED|2019-06-01T03:00:00|3000|n1|3
3|bin|art|short|COMPLETED|2019-06-01T04:10:00|6000|n2|2
4|daemon|lab|short|COMPLETED|2019-06-01T07:30:00|3600|n2|4
5|daemon|art|main|COMPLETED|2019-06-01T09:00:00|3600|n1|1
EOF
period=(start=2019-06-01T02:00 end=2019-06-01T08:00)

# Slurm has no command that imports jobs, so they are written to its database.
give_slurm_the_past() {
    for account in lab art; do
        sacctmgr -i add account "$account"
        sacctmgr -i add user bin,daemon "account=$account"
    done
    {
        echo "SET sql_mode = '';"
        echo "INSERT INTO test_event_table SET tres = '1=8', cluster_nodes = 'n[1-2]',
            time_start = $(date -d 2019-06-01 +%s), time_end = $(date -d 2019-06-02 +%s);"
        tail -n +2 past | while IFS='|' read -r job user account partition _ start seconds node cpus; do
            start=$(date -d "$start" +%s)
            echo "INSERT INTO test_job_table SET id_job = $job, id_user = $(id -u "$user"), account = '$account',
                id_assoc = (SELECT id_assoc FROM test_assoc_table WHERE user = '$user' AND acct = '$account'),
                \`partition\` = '$partition', state = 3, nodelist = '$node', nodes_alloc = 1, tres_alloc = '1=$cpus',
                time_submit = $start, time_eligible = $start, time_start = $start, time_end = $start + $seconds;"
        done
    } | mariadb --no-defaults --socket "${SLURM_CONF%/*}/database/socket" slurm_acct_db
    sacctmgr -i rollup "${period[0]#*=}" "${period[1]#*=}"
}
if is_slurm; then give_slurm_the_past; else anthill import sacct past; fi >/dev/null 2>>errors

# With these records, Slurm's two cluster reports by association leave out rows that its tables have.
# The report of top users has the same figures.
try sreport -nP -t seconds user top "${period[@]}" format=login,account,used
try sreport -nP -t hours user top "${period[@]}" topcount=2 format=login,account,used
try sreport -nP user top "${period[@]}" group format=login,used
try sreport -nP cluster utilization "${period[@]}" format=allocated,down,planneddown
# Slurm 22.05 has no column of totals, so only the three columns of sizes are compared.
for words in '' printjobcount 'users=bin partitions=short'; do
    try sh -c "sreport -nP job sizesbyaccount ${period[*]} accounts=art,lab flatview grouping=2,4 $words | cut -d'|' -f2-5 | sort"
done
