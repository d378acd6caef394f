"""Runs a Snakemake workflow of two counts and their sum, a rule that fails, and a rule that is cancelled."""

import csv
import subprocess
import time
from pathlib import Path

Path("Snakefile").write_text("""
rule all:
    input: "sum", "broken", "endless"
rule count:
    output: "count{n}"
    threads: 2
    resources: mem_mb=500, runtime=5, slurm_account="default"
    shell: "seq {wildcards.n} | wc -l > {output}"
rule sum:
    input: "count3", "count4"
    output: "sum"
    shell: "echo $(( $(cat count3) + $(cat count4) )) > {output}"
rule broken:
    output: "broken"
    shell: "exit 3"
rule endless:
    output: "endless"
    shell: "echo $ANTHILL_JOB_ID > started; sleep 600"
""")
options = "--executor slurm --jobs 8 --keep-going --slurm-init-seconds-before-status-checks 2 --seconds-between-status-checks 2"
options += " --slurm-efficiency-report"
with open("snakemake.log", "w") as log:
    snakemake = subprocess.Popen(["snakemake", *options.split()], stderr=log)
started = Path("started")
while not (started.exists() and started.read_text()) and snakemake.poll() is None:
    time.sleep(0.1)
if started.exists():
    subprocess.run(["scancel", started.read_text().strip()], check=True)
status, said = snakemake.wait(), Path("snakemake.log").read_text()
print(said)
assert status == 1
assert Path("sum").read_text() == "7\n"
assert "SLURM status is: 'FAILED'" in said
assert "SLURM status is: 'CANCELLED'" in said
with next(Path().glob("efficiency_report_*.csv")).open() as report:
    rows = list(csv.DictReader(report))
counts = [row for row in rows if "count" in row["RuleName"]]
assert len(counts) == 2, rows
assert all(float(row["CPU Efficiency (%)"]) > 0 and float(row["Memory Usage (%)"]) > 0 for row in counts), rows
