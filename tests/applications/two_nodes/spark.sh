#!/bin/bash
# A standalone Spark cluster inside a job: a master on the first node, a worker on each node, and
# a word count.
#SBATCH --nodes 2 --ntasks-per-node 1 --cpus-per-task 1 --time 10
set -eu
export SPARK_LOCAL_DIRS=$TMPDIR PYSPARK_PYTHON=$SPARK/bin/python PATH=$SPARK/bin:$PATH
master=spark://$(hostname):7077

UNTIL=counted python timed.py spark-class org.apache.spark.deploy.master.Master --host "$(hostname)" &
UNTIL=counted srun python timed.py spark-class org.apache.spark.deploy.worker.Worker \
    --cores 1 --memory 1g --work-dir "$PWD/work" "$master" &
trap 'touch counted; wait' EXIT
python timed.py spark-submit --master "$master" --total-executor-cores 2 \
    --conf spark.ui.enabled=false --conf spark.scheduler.minRegisteredResourcesRatio=1 \
    --conf spark.scheduler.maxRegisteredResourcesWaitingTime=5m word_count.py
cat worker-cpu.*
